"""Everything that knows vLLM: its wire format, its feedback, its launch, and a simulator of it."""
