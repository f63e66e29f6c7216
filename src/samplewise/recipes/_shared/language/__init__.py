"""What `llm`, `dpo` and `grpo` have in common."""
