// Go's net/http, with database/sql and redigo for the databases.
package main

import (
	"database/sql"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"path"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gomodule/redigo/redis"
	_ "github.com/lib/pq"
)

// Enough that no connection is closed and opened again under load.
const idleConnections = 256

var stepsDone, spinResult atomic.Uint64

func text(w http.ResponseWriter, body string, err error) {
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	io.WriteString(w, body)
}

func spin(steps int) {
	for ; steps > 0; steps-- {
		state := spinResult.Load() | 1
		for i := 0; i < 10000; i++ {
			state ^= state << 13
			state ^= state >> 7
			state ^= state << 17
		}
		spinResult.Store(state)
		stepsDone.Add(1)
	}
}

func databases() {
	pool := &redis.Pool{
		MaxIdle: idleConnections,
		Dial:    func() (redis.Conn, error) { return redis.DialURL(os.Getenv("REDIS_URL")) },
	}
	http.HandleFunc("/redis", func(w http.ResponseWriter, r *http.Request) {
		connection := pool.Get()
		defer connection.Close()
		value, err := redis.String(connection.Do("GET", "greeting"))
		text(w, value, err)
	})

	var prepare sync.Once
	var statement *sql.Stmt
	http.HandleFunc("/postgres", func(w http.ResponseWriter, r *http.Request) {
		prepare.Do(func() {
			db, err := sql.Open("postgres", os.Getenv("POSTGRES_URL")+"?sslmode=disable")
			if err == nil {
				db.SetMaxIdleConns(idleConnections)
				statement, err = db.Prepare("SELECT typname FROM pg_type WHERE oid = $1")
			}
			if err != nil {
				log.Fatal(err)
			}
		})
		var name string
		err := statement.QueryRow(25).Scan(&name)
		text(w, name, err)
	})
}

func main() {
	start := time.Now()
	download := make([]byte, 1<<20)
	for i := range download {
		download[i] = byte('a' + i%26)
	}

	http.HandleFunc("/plaintext", func(w http.ResponseWriter, r *http.Request) {
		text(w, "Hello, World!", nil)
	})
	http.HandleFunc("/json", func(w http.ResponseWriter, r *http.Request) {
		body, _ := json.Marshal(struct {
			Message string `json:"message"`
		}{"Hello, World!"})
		w.Header().Set("Content-Type", "application/json")
		w.Write(body)
	})
	http.HandleFunc("/sleep/", func(w http.ResponseWriter, r *http.Request) {
		ms, err := strconv.Atoi(path.Base(r.URL.Path))
		time.Sleep(time.Duration(ms) * time.Millisecond)
		text(w, "slept", err)
	})
	http.HandleFunc("/upload", func(w http.ResponseWriter, r *http.Request) {
		length, err := io.Copy(io.Discard, r.Body)
		text(w, strconv.FormatInt(length, 10), err)
	})
	http.HandleFunc("/download", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/octet-stream")
		w.Header().Set("Content-Length", strconv.Itoa(len(download)))
		w.Write(download)
	})
	http.HandleFunc("/hog/spin/", func(w http.ResponseWriter, r *http.Request) {
		steps, err := strconv.Atoi(path.Base(r.URL.Path))
		spin(steps)
		text(w, "done", err)
	})
	http.HandleFunc("/progress", func(w http.ResponseWriter, r *http.Request) {
		text(w, fmt.Sprint(stepsDone.Load(), time.Since(start).Nanoseconds()), nil)
	})
	databases()
	log.Fatal(http.ListenAndServe(os.Getenv("ADDRESS"), nil))
}
