"""Render the chat templates that tenants bring in child processes, under limits."""
