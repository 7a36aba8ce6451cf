"""What contestants do. A workload is a generator: it sets up, yields one trial, and tidies up."""
