"""Record the conditions in which a test failed, restore them, and vary them."""
