"""`llm data prepare`: from users' files to a tokenized corpus."""
