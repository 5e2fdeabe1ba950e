"""What torch platforms share: the worker and runner, weight loading and sampling."""
