"""Tables: `readers` parse a file into a `Table`, and `features` converts that to a Dataset."""
