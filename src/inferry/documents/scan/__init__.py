"""Reading a page of which there are only pixels, and checking the result against its ink."""
