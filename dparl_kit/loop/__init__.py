"""The stage loop, the run folder, and what is built on finished runs."""
