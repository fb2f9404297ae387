# spark-regmetrics evaluate --config conf/example.yaml
# Keys are the flags' names with underscores. Paths are relative to this file.
input: example.csv
actual: sales
prediction: [gbm, linear]
slice: [overall, region]
metric: [mae, rmse, mape, r2]
