"""Pure planners and the cost model. Nothing here imports MLIR."""
