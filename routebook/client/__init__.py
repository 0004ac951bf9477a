"""The Python clients and custom strategies. `routebook` exports their public names."""
