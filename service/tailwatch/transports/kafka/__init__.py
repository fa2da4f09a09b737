"""Reading Kafka. `consumer` fetches, `decoding` makes batches, and `storing` joins the two to the store."""
