# The balance between realistic, sufficient and small edits.
follow_weight: {low: 0.5, high: 10, log: true}
consistency_weight: {low: 0.3, high: 4, log: true}
gate_weight: {low: 0.05, high: 1.5, log: true}
edit_weight: {low: 0, high: 10}
