"""`llm plan`: a recipe's parameters and FLOPs, and its layout, memory and time on absent hardware."""
