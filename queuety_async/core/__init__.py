"""The vocabulary that every other package shares: jobs, their options and payloads, gates, and errors."""
