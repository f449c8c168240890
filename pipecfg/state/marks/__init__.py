"""The option `incremental`: which rows and files a pipeline has had, and which are new."""
