"""Routes: the distance from every lane to a car's goals, and the way that it should take from where it is.

Each car has two tables of those distances, in ROUTE_UNITs by node: for its present goal and for the one after.
"""

import math

import numpy as np

from hotlap.tasks.driving.maps.network import CHANGE_COST, ROUTE_UNIT, SHORTEST_LINK, Network
from hotlap.tasks.driving.simulator.geometry import in_frame, indicate, norm, on_level, window
from hotlap.tasks.driving.simulator.records import AHEAD, Record, inlined, kernel
from hotlap.tasks.driving.simulator.searching import EXCLUDED, cheapest
from hotlap.tasks.driving.simulator.signals import DARK, SIDEWAYS, YELLOW, approach, gap_to, shown_at
from hotlap.tasks.driving.simulator.tables import Layer, Maps, lanes_before, segments_at
from hotlap.tasks.driving.simulator.vectors import LANES, load

NO_ROUTE = 65535
DETOUR = 300.0  # Routes are known that are up to this many metres longer than the farthest goal.
MOST_BUCKETS = round((1000 + DETOUR) / ROUTE_UNIT / SHORTEST_LINK) + 1
NODE_REACH = 12.0  # A car is matched to a node within this many metres.
# In that match, facing straight against a node counts as twice the first of these metres. Each metre by which its
# route is longer than the car's was counts as the second, up to the third.
TURN_COST, DETOUR_COST, MOST_DETOUR_COST = 6.0, 0.05, 2.5
SIGHT = 60.0  # A car sees the next stop line within this many metres along its route.
EAGERNESS = 1.0  # A change of lane is taken as soon as it is within this many metres of the shortest way.


@inlined
def first_node(maps: Maps, grid: Record) -> int:
    return maps.node_layer.cells[grid.first_cell]


@kernel
def plan(network: Network, first: int, goal: int, farthest: float, table: np.ndarray, queue: np.ndarray) -> None:
    """Fill `table` with the distance to the node `goal` from each node of a map, whose first is `first`.

    This is Dijkstra's search with a bucket for each half metre (Dial, 1969). `queue` starts with the first entry of
    each bucket. An entry is a node, and then the place of the bucket's next entry.
    """
    for index in range(len(table)):
        table[index] = NO_ROUTE
    if goal < 0:
        return
    buckets = min(int((farthest + DETOUR) / ROUTE_UNIT) // SHORTEST_LINK, MOST_BUCKETS)
    for bucket in range(buckets):
        queue[bucket] = 0
    table[goal - first], queue[0], queue[buckets], queue[buckets + 1], end = 0, buckets, goal, 0, buckets + 2
    for bucket in range(buckets):
        entry = queue[bucket]
        while entry:
            node, entry = queue[entry], queue[entry + 1]
            distance = int(table[node - first])
            if distance // SHORTEST_LINK != bucket:  # A shorter way to it has been found since.
                continue
            for index in range(network.link_starts[node], network.link_starts[node + 1]):
                source, total = network.links[index].source, distance + network.links[index].cost
                if total < min(table[source - first], buckets * SHORTEST_LINK):
                    table[source - first], later = total, total // SHORTEST_LINK
                    queue[end], queue[end + 1], queue[later], end = source, queue[later], end, end + 2


@kernel
def match_node(nodes: Layer, grid: Record, place: Record, table: np.ndarray, expected: float) -> int:
    """Return the node that a body is at, or -1. Among overlapping lanes, one `expected` metres from the goal wins."""
    best, node, first = EXCLUDED, -1, nodes.cells[grid.first_cell]
    low, stop, width = window(grid, place.x, place.y, NODE_REACH)
    for cell in range(low, stop, grid.columns):
        end = nodes.cells[cell + width]
        for start in range(nodes.cells[cell], end, LANES):
            near = segments_at(nodes.table, start)
            x, y = near.x - place.x, near.y - place.y
            distance, detour = math.sqrt(x * x + y * y), max(load(table, start - first) * ROUTE_UNIT - expected, 0.0)
            turned = 1 - in_frame(place, near.cos, near.sin)[0]
            costs = distance + TURN_COST * turned + min(DETOUR_COST * detour, MOST_DETOUR_COST)
            allowed = (distance <= NODE_REACH) & on_level(place, near.z) & lanes_before(start, end)
            best, node = cheapest(costs, allowed, start, best, node)
    return node


@kernel
def follow_route(maps: Maps, rules: Record, world: Record, car: Record, tables: np.ndarray) -> None:
    """Find a car on the lanes. Set its distance to the goal, the path ahead of it and its next stop line."""
    grid, nodes, network = maps.grids[world.map], maps.nodes, maps.network
    first, leg = first_node(maps, grid), car.goals_passed
    car.node = node = match_node(maps.node_layer, grid, car, tables[leg % 2], car.distance)
    car.distance = norm(car.goal_x - car.x, car.goal_y - car.y)
    x, y, covered, filled, line = car.x, car.y, 0.0, 0, -1
    if node >= 0:
        x, y = float(nodes[node].x), float(nodes[node].y)
        covered = (x - car.x) * maps.node_layer.table[3, node] + (y - car.y) * maps.node_layer.table[4, node]
        if tables[leg % 2, node - first] != NO_ROUTE:
            car.distance = max(car.distance, tables[leg % 2, node - first] * ROUTE_UNIT + covered)
    heading_x, heading_y = car.cos, car.sin
    for _ in range(int(4 * SIGHT)):  # The walk is bounded, as a loop of tiny lanes leads nowhere.
        if covered >= SIGHT or node < 0:
            break
        here = network.waypoints[node].line
        if line < 0 <= here and shown_at(rules, world, network.lines[here]) != DARK:
            gap = gap_to(network.lines[here], car)
            if gap > 0 or covered > SIDEWAYS:
                line, car.line_distance = here, gap if covered <= SIDEWAYS else covered - car.length / 2
        if node == car.goal_nodes[leg] and leg == car.goals_passed and car.later_goals:
            leg += 1
        arrived = node == car.goal_nodes[leg]
        if arrived and norm(car.goal_x - x, car.goal_y - y) > 1.5 and leg == car.goals_passed:
            break  # A recorded goal may lie beside the lanes.
        node = _next_node(nodes, network.waypoints, node, tables[leg % 2], first, car)
        if node >= 0:
            step = max(norm(nodes[node].x - x, nodes[node].y - y), 1e-6)
            heading_x, heading_y = (nodes[node].x - x) / step, (nodes[node].y - y) / step
            while filled < len(AHEAD) and AHEAD[filled] <= covered + step:
                rest = AHEAD[filled] - covered
                car.path[filled, 0], car.path[filled, 1], filled = (
                    x + rest * heading_x,
                    y + rest * heading_y,
                    filled + 1,
                )
            x, y, covered = float(nodes[node].x), float(nodes[node].y), covered + step
    # Where the lanes end before the goal, the path goes straight to it.
    to_goal = norm(car.goal_x - x, car.goal_y - y)
    if (node >= 0 or car.node < 0 or car.distance > covered + 2) and to_goal > 1e-3:
        heading_x, heading_y = (car.goal_x - x) / to_goal, (car.goal_y - y) / to_goal
    for point in range(filled, len(AHEAD)):
        rest = AHEAD[point] - covered
        car.path[point, 0], car.path[point, 1] = x + rest * heading_x, y + rest * heading_y
    indicate(car, car.path[3, 0], car.path[3, 1])
    _keep_line(network.lines, car, line)
    is_yellow = car.line >= 0 and shown_at(rules, world, network.lines[car.line]) == YELLOW
    car.yellow_seconds = is_yellow * (car.yellow_seconds + rules.step_seconds)


@inlined
def _next_node(nodes: np.ndarray, waypoints: np.ndarray, node: int, table: np.ndarray, first: int, car: Record) -> int:
    """Return the next node of the shortest route. With no route, it is the branch that leads nearest to the goal."""
    here, sides = nodes[node], waypoints[node].sides
    if here.branches == 1 and sides[0] < 0 and sides[1] < 0:
        return here.next[0]
    best, chosen = math.inf, -1
    for branch in range(-len(sides), here.branches):
        after = sides[branch] if branch < 0 else here.next[branch]
        if after >= 0:
            x, y = nodes[after].x, nodes[after].y
            cost = table[after - first] * ROUTE_UNIT + math.sqrt((x - here.x) ** 2 + (y - here.y) ** 2)
            cost += (CHANGE_COST - EAGERNESS) * (branch < 0)
            if table[after - first] == NO_ROUTE:
                cost += norm(car.goal_x - x, car.goal_y - y) + SIGHT * (branch < 0)
            if cost < best:
                best, chosen = cost, after
    return chosen


@inlined
def _keep_line(lines: np.ndarray, car: Record, found: int) -> None:
    """Take the stop line that the route leads to. A car that has left its lane stays bound by the one just ahead."""
    if found != car.line and car.line >= 0:
        old = lines[car.line]
        gap, aside = gap_to(old, car), abs(in_frame(old, car.x - old.x, car.y - old.y)[1])
        if 0 < gap <= SIDEWAYS and aside <= SIDEWAYS and (found < 0 or car.line_distance > gap + 5):
            car.line_distance = gap
            return
        if found >= 0 and lines[found].junction == old.junction and lines[found].phase == old.phase:
            car.line = found  # It has changed lanes before the same signal.
    approach(car, found)
