"""Running sums, products and log-sum-exps: along axes, or within packed runs of rows."""
