"""vLLM's servers as an engine. docs/vllm.md is its manual."""
