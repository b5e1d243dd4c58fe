"""`llm report`: one HTML page that compares runs."""
