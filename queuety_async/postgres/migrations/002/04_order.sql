-- A message with the topic 'order' has one key, and its data is the id of a job that was stored or has ended there.
-- A key that passes its turn on reads these too, so it overlooks no job that is committed and not yet announced.
ALTER TABLE queuety.outbox ADD order_key text COLLATE "C";
CREATE INDEX outbox_order ON queuety.outbox (order_key) WHERE order_key IS NOT NULL;
