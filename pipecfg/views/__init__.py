"""What people read about pipelines and strategies."""
