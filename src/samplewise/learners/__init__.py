"""Optimizers and what drives them: schedules, units and clipping."""
