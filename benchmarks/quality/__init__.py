"""Sample quality against network evaluations. docs/few-steps.md has the commands."""
