"""What torch platforms share: batch building, weight loading and sampling."""
