-- The views of a run, on source.trials and source.errors (the stored rows, each with its position), source.cells (the
-- manifest's cells) and source.labels (labels.json). source.rewound tells a feed's discarded weights (feed/rewinds.json).
-- The right side of a join is held in memory and the left is streamed, so trials and transcripts are always on the left.

-- The last stored attempt of each trial that has no row. Not by started_at, which a crash row lacks.
CREATE VIEW source.latest AS
SELECT max(position) AS position
FROM source.errors
ANTI JOIN (SELECT trial_id FROM source.trials SEMI JOIN source.errors USING (trial_id)) USING (trial_id)
GROUP BY trial_id;

-- The rows that the current sweep counts, under its names. `cell` is an index into the manifest's cells.
CREATE MACRO source.relabelled(stored) AS TABLE
SELECT
    r.* REPLACE (
        c.arm AS arm,
        c.factors AS factors,
        if(l.task_id IS NULL, r.domain, l.domain) AS domain,
        if(l.task_id IS NULL, r."group", l."group") AS "group",
        if(l.task_id IS NULL, r.metadata, l.metadata) AS metadata,
        if(l.task_id IS NULL, r.task_hash, l.task_hash) AS task_hash
    ),
    c.cell
FROM query_table(stored) r
JOIN source.cells c ON r.suite = c.suite AND r.arm = c.stored_arm
LEFT JOIN source.labels l ON r.suite = l.suite AND r.arm = l.stored_arm AND r.task_id = l.task_id
WHERE (c.repeats IS NULL OR r.repeat < c.repeats) AND l.dropped IS NOT TRUE;

-- The views in `numbered` keep `position` and `cell`.
CREATE VIEW numbered.trials AS
FROM source.relabelled('source.trials') WHERE source.rewound(policy_version, repeat) IS NOT TRUE;

-- An error row of format 1 or of a crash has no labels, so takes them from any row of its task.
CREATE VIEW numbered.errors AS
SELECT e.* REPLACE (
    coalesce(e.domain, known.domain) AS domain,
    coalesce(e."group", known."group") AS "group",
    coalesce(e.metadata, known.metadata) AS metadata
)
FROM source.relabelled('source.errors') e
LEFT JOIN (
    SELECT suite, task_id, any_value(domain) AS domain, any_value("group") AS "group", any_value(metadata) AS metadata
    FROM (
        SELECT suite, task_id, domain, "group", metadata FROM numbered.trials
        UNION ALL
        SELECT suite, task_id, domain, "group", metadata FROM source.relabelled('source.errors')
    )
    SEMI JOIN (FROM source.errors WHERE domain IS NULL AND "group" IS NULL) USING (suite, task_id)
    GROUP BY suite, task_id
) known USING (suite, task_id);

CREATE VIEW numbered.latest_errors AS FROM numbered.errors SEMI JOIN source.latest USING (position);

CREATE VIEW stored_trials AS SELECT * EXCLUDE (position) FROM source.trials;
CREATE VIEW stored_errors AS SELECT * EXCLUDE (position) FROM source.errors;
CREATE VIEW stored_latest_errors AS SELECT * EXCLUDE (position) FROM source.errors SEMI JOIN source.latest USING (position);
CREATE VIEW trials AS SELECT * EXCLUDE (position, cell) FROM numbered.trials;
CREATE VIEW errors AS SELECT * EXCLUDE (position, cell) FROM numbered.errors;
CREATE VIEW latest_errors AS SELECT * EXCLUDE (position, cell) FROM numbered.latest_errors;
