"""What a gateway costs: draftgate beside vllm-router, smg and LiteLLM."""
