-- Replicas that start together take turns. The statements of this file are one transaction.
SELECT pg_advisory_xact_lock(1);
SET LOCAL client_min_messages = warning;

CREATE TABLE IF NOT EXISTS tenants (
    id bigserial PRIMARY KEY,
    name text NOT NULL UNIQUE,
    password_hash text NOT NULL
);

-- API keys, which never expire, and sessions. Only a hash of each token is stored.
CREATE TABLE IF NOT EXISTS credentials (
    token_hash bytea PRIMARY KEY,
    tenant_id bigint NOT NULL REFERENCES tenants,
    expires_at timestamptz NOT NULL
);

CREATE TABLE IF NOT EXISTS endpoints (
    id bigserial PRIMARY KEY,
    tenant_id bigint NOT NULL REFERENCES tenants,
    url text NOT NULL,
    secret text NOT NULL
);
CREATE INDEX IF NOT EXISTS endpoints_by_tenant ON endpoints (tenant_id);

CREATE TABLE IF NOT EXISTS events (
    tenant_id bigint REFERENCES tenants,
    id bigserial,
    -- The JSON that endpoints receive, on one line.
    body text NOT NULL,
    trace_parent text,
    PRIMARY KEY (tenant_id, id)
);

CREATE TABLE IF NOT EXISTS deliveries (
    event_id bigint,
    endpoint_id bigint REFERENCES endpoints ON DELETE CASCADE,
    status text NOT NULL DEFAULT 'pending' CHECK (status IN ('pending', 'delivered', 'failed')),
    attempt_count integer NOT NULL DEFAULT 0,
    next_attempt_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (event_id, endpoint_id)
);
CREATE INDEX IF NOT EXISTS deliveries_due ON deliveries (next_attempt_at) WHERE status = 'pending';
