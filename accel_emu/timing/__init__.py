"""The cycle model: what each event costs, when it runs, and what to change."""
