-- The candidate at the top of the leaderboard.
select candidate from leaderboard where rank = 1
