"""The per-camera part of the fourth stage: turns tracks into observations and views."""
