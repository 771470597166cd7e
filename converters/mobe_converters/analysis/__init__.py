"""What a model has to spare, and what each budget would cost."""
