"""Connections, batching, migrations, and every line of SQL."""
