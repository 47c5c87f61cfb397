"""What each thing that a contraction does costs a compute unit, in clock cycles.

`python -m benchmarks.schedules.fit` fits them to measurements, and rewrites the numbers here.
"""

# Issuing instructions. The unit's workgroups share this.
#: One multiply-add of ordinary arithmetic, or one packed dot product.
MULTIPLY_ADD = 0.0078
#: One byte of depth for one result, in fragments, and by a warpgroup.
FRAGMENT_PRODUCT = 0.00028
WARPGROUP_PRODUCT = 0.00018
#: One invocation's load of a vector, with its address; the same as an asynchronous copy; and of a lone element.
LOAD = 0.14
COPY = 0.0013
GATHER = 0.0021
#: One invocation's arrival at a barrier.
BARRIER = 0.097
#: One operator of the epilogue, for one result.
OPERATOR = 0.014
#: Starting an invocation.
INVOCATION = 0.21
#: Adding one value to another invocation's.
SHUFFLE = 0.00097

# Workgroup memory and the first cache, which are one array.
#: One byte, read and written.
SHARED_READ = 0.0044
SHARED_WRITE = 0.012
#: One sum on its way through to the epilogue, or to another subgroup.
EXCHANGE = 0.11
#: One register that is spilled, for one step.
SPILL = 0.0022
#: One cache line that an invocation has to itself.
LINE = 0.034

# The path to the device's shared cache.
#: One byte of an operand, and what it costs more where a step takes only part of each cache line.
CACHE_READ = 0.0018
PARTIAL_LINE = 0.0039
#: One byte that the epilogue reads or writes.
RESULT_BYTE = 0.02
#: One byte from the device's memory, for each unit that shares the job.
MEMORY_BYTE = 0.068

# Latencies, which only another workgroup on the unit can hide.
#: From a workgroup's start to its first operands.
START = 1500.0
#: Working out where one of an invocation's loads begins.
ADDRESS = 52.0
#: A step's barriers and waits.
STEP = 76.0
#: Waiting for a warpgroup's product, where the next isn't already started.
PRODUCT_LATENCY = 69.0
#: A load from the shared cache, divided by the steps that it is started ahead.
CACHE_LATENCY = 520.0
#: Each of one invocation's loads, of its elements that are gathered singly, and of its bytes from workgroup memory.
OWN_LOAD = 0.15
OWN_GATHER = 0.48
OWN_SHARED_READ = 0.014
#: Each of one invocation's multiply-adds, and bytes of depth for a result.
OWN_MULTIPLY_ADD = 0.3
OWN_FRAGMENT_PRODUCT = 0.044
OWN_WARPGROUP_PRODUCT = 0.013
#: Each of one invocation's operators in the epilogue, and of its bytes there.
OWN_OPERATOR = 0.42
OWN_RESULT_BYTE = 0.14
#: Each of one invocation's sums that it exchanges, and a round of that through workgroup memory.
OWN_EXCHANGE = 0.47
EXCHANGE_LATENCY = 180.0
