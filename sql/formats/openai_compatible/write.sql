-- Neighbours of one side become one message. Templates count only the replies that have no calls, so the model must
-- speak between a result and the user, and the user before a reply that is to go on.
CREATE FUNCTION turnlog._openai_compatible_arrange(parts turnlog.part[], at_start boolean, at_end boolean)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    previous turnlog.part;
    arranged turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY turnlog._openai_chat_arrange(parts, at_start, at_end) LOOP
        CONTINUE WHEN part.kind = 'void' OR part.role = 'assistant' AND part.kind = 'media';
        IF part.role = 'system' THEN
            part := turnlog._as_user_text(part);
        END IF;
        IF part.role = 'user' AND previous.role = 'tool' THEN
            arranged := arranged || turnlog._new_part('assistant', 'text', words => turnlog._no_text());
        ELSIF part.role = previous.role THEN
            part.joins := true;
            IF part.kind = 'text' AND previous.kind = 'text' AND part.message <> previous.message THEN
                part.text := CASE part.role WHEN 'user' THEN E'\n' ELSE E'\n\n' END || part.text;
            END IF;
        END IF;
        arranged := arranged || part;
        previous := part;
    END LOOP;
    IF at_end AND previous.role = 'assistant' AND previous.pending THEN
        arranged := arranged || turnlog._new_part('user', 'text', message => previous.message);
    END IF;
    RETURN CASE WHEN at_start THEN turnlog._with_user_first(arranged) ELSE arranged END;
END
$$;

-- Every call is a function's. A side that speaks must say something.
CREATE FUNCTION turnlog._openai_compatible_write(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    mended turnlog.part[];
    is_silent boolean := true;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind IN ('call', 'result') THEN
            part.id := turnlog._openai_compatible_id(part.id);
            part.text := CASE part.kind WHEN 'call' THEN turnlog._arguments_object(part.text) END;
        END IF;
        part.variant := NULL;
        is_silent := is_silent AND part.kind = 'text' AND turnlog._is_blank(part.text);
        mended := mended || part;
    END LOOP;
    RETURN CASE WHEN is_silent AND part.role <> 'system'
        THEN turnlog._openai_chat_spell_step(part.role, turnlog._no_text(), NULL, NULL)
        ELSE turnlog._openai_chat_write(mended, NULL) END;
END
$$;

CREATE FUNCTION turnlog._openai_compatible_write_preamble(messages json[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN turnlog._openai_chat_spell_step('system', (
        SELECT string_agg(turnlog._joined_text(turnlog._openai_chat_read(m)), E'\n\n') FROM unnest(messages) m
    ), NULL, NULL);
END
$$;

CREATE FUNCTION turnlog._openai_compatible_write_tools(tools turnlog.tool[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN turnlog._openai_chat_write_tools(ARRAY(
        SELECT ROW(t.name, t.description, t.schema, t.strict, NULL, NULL, NULL)::turnlog.tool
        FROM unnest(tools) t), NULL);
END
$$;
