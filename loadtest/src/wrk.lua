-- Arguments: a file holding the raw request, then optionally one holding the right reply's body.
-- With neither, wrk makes its own request.

local threads = {}
wrong = 0

local function contents(path)
   local file = assert(io.open(path, "rb"))
   local bytes = file:read("*a")
   file:close()
   return bytes
end

function setup(thread)
   table.insert(threads, thread)
end

function init(args)
   if args[1] then
      -- Defining `request` would cost a call into Lua for each one.
      local raw = contents(args[1])
      wrk.format = function() return raw end
   end
   if args[2] then
      local expected = contents(args[2])
      response = function(status, _, body)
         if status ~= 200 or body ~= expected then wrong = wrong + 1 end
      end
   end
   print("ready")
   io.stdout:flush()
end

function done(summary)
   local errors, total_wrong = summary.errors, 0
   for _, thread in ipairs(threads) do total_wrong = total_wrong + thread:get("wrong") end
   print(string.format(
      '{"replies":%d,"bytes":%d,"microseconds":%d,"socket_errors":%d,"wrong":%d}',
      summary.requests, summary.bytes, summary.duration,
      errors.connect + errors.read + errors.write + errors.timeout,
      math.max(errors.status, total_wrong)))
end
