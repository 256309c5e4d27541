-- wrk script. Arguments: a file with one JSON body per line, and the mean pause of a connection in milliseconds.
-- Each @UNIQUE@ in a body becomes a value that no earlier request had.
local bodies = {}
local requests = {}
local request_count = 0
local run_id = os.time()

function init(arguments)
  wrk.method = "POST"
  wrk.headers["Content-Type"] = "application/json"
  for body in io.lines(arguments[1]) do
    table.insert(bodies, body)
    table.insert(requests, not body:find("@UNIQUE@") and wrk.format(nil, nil, nil, body))
  end
  mean_pause = tonumber(arguments[2])
  if mean_pause == 0 then
    delay = nil
  end
end

-- Exponential pauses on many connections approximate Poisson arrivals.
function delay()
  return math.floor(-mean_pause * math.log(1 - math.random()))
end

function request()
  request_count = request_count + 1
  local index = request_count % #bodies + 1
  if requests[index] then
    return requests[index]
  end
  local body = bodies[index]:gsub("@UNIQUE@", "u" .. run_id .. "x" .. request_count)
  return wrk.format(nil, nil, nil, body)
end

function done(summary, latency)
  local errors = summary.errors
  local error_count = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(summary.requests, summary.duration, latency:percentile(50), latency:percentile(99), error_count)
end
