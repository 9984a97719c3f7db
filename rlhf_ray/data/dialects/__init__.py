"""From the row formats of other trainers to prompts, texts and pairs."""
