"""Stand-ins for layers of `transformers` and `peft`, which compute the same functions with less work on a CPU."""
