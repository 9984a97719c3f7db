"""The process that runs steps: it schedules tasks on workers, and holds no weights."""
