"""Fine-tuning runs under TRL's trainers at their defaults, each contender in a process of its own."""
