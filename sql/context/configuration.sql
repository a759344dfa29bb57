-- The configured instructions and tools, in the format being written. They come before all else in a request.

-- Where they stand among the steps. No event has slot 0 of turn 0.
CREATE FUNCTION turnlog._configuration_step() RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN turnlog._position_of(0);

CREATE FUNCTION turnlog._stored_configuration(f turnlog.frame) RETURNS turnlog.configuration
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN turnlog._configuration_of((turnlog._event_at(f.task_id, f.configured_seq)).data);
END
$$;

-- A list of tools has its cache marks where a message's list of blocks has them.
CREATE FUNCTION turnlog._tools_as_item(tools json) RETURNS json
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN json_typeof(tools) = 'array' THEN ('{"content":' || tools::text || '}')::json ELSE tools END;

-- Its cache marks, as kept_marks takes a message's: those of the tools first. NULL if it has none for this format.
CREATE FUNCTION turnlog._marked_configuration(f turnlog.frame) RETURNS turnlog.repairs[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    given turnlog.configuration := turnlog._stored_configuration(f);
    marked turnlog.repairs;
BEGIN
    marked.step := turnlog._configuration_step();
    marked.seq := f.configured_seq;
    marked.marks := CASE WHEN given.format = f.format THEN
        turnlog._marks(f.format, turnlog._tools_as_item(given.tools)) || turnlog._marks(f.format, given.prompt) END;
    RETURN CASE WHEN marked.marks IS NOT NULL THEN ARRAY[marked] END;
END
$$;

CREATE FUNCTION turnlog._with_kept_marks(given turnlog.configuration, lifetimes int[]) RETURNS turnlog.configuration
LANGUAGE plpgsql STABLE AS $$
DECLARE
    item json := turnlog._tools_as_item(given.tools);
    on_tools int := coalesce(cardinality(turnlog._marks(given.format, item)), 0);
BEGIN
    item := turnlog._with_marks(given.format, item, lifetimes[:on_tools]);
    given.tools := CASE WHEN json_typeof(given.tools) = 'array' THEN item -> 'content' ELSE item END;
    given.prompt := turnlog._with_marks(given.format, given.prompt, lifetimes[on_tools + 1:]);
    RETURN given;
END
$$;

-- As a system message. NULL if there are none.
CREATE FUNCTION turnlog._written_prompt(given turnlog.configuration, format text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    parts turnlog.part[] := turnlog._read(given.format, given.prompt);
BEGIN
    IF given.format <> format THEN
        parts := ARRAY(SELECT turnlog._new_part('system', 'text', words => p.text)
                       FROM unnest(parts) p WHERE p.kind = 'text');
    ELSIF NOT EXISTS (SELECT FROM unnest(parts) p WHERE p.changed) THEN
        RETURN given.prompt::text;
    END IF;
    RETURN turnlog._write_parts(format, turnlog._traits(format), parts);
END
$$;

-- A tool's name is mended just as the name in a call of it is. NULL if the format can take none of them.
CREATE FUNCTION turnlog._written_tools(given turnlog.configuration, format text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rules turnlog.format_traits := turnlog._traits(format);
    original json := CASE WHEN given.format = format THEN given.tools END;
    tool turnlog.tool;
    tools turnlog.tool[];
BEGIN
    FOREACH tool IN ARRAY coalesce(turnlog._read_tools(given.format, given.tools), '{}') LOOP
        IF given.format <> format THEN
            CONTINUE WHEN tool.name IS NULL;
            tool.raw := NULL;
        END IF;
        IF turnlog._breaks_rule(tool.name, rules.name_forbids, rules.max_name) THEN
            tool.name := turnlog._sent_name(rules, tool.name);
            tool.raw := NULL;
            original := NULL;
        END IF;
        tools := tools || tool;
    END LOOP;
    RETURN CASE WHEN tools IS NOT NULL THEN turnlog._write_tools(format, tools, original) END;
END
$$;

CREATE FUNCTION turnlog._written_configuration(f turnlog.frame, OUT prompt text, OUT tools text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    given turnlog.configuration := turnlog._stored_configuration(f);
BEGIN
    IF given.format = f.format AND f.marks IS NOT NULL THEN
        given := turnlog._with_kept_marks(given, coalesce(f.marks ->> f.configured_seq::text, '{}')::int[]);
    END IF;
    prompt := CASE WHEN given.prompt IS NOT NULL THEN turnlog._written_prompt(given, f.format) END;
    tools := CASE WHEN given.tools IS NOT NULL THEN turnlog._written_tools(given, f.format) END;
END
$$;
