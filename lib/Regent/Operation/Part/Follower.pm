package Regent::Operation::Part::Follower;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Moves one replica from the old primary to the new one.

use Exporter 'import';
use Regent::Act::Fence;
use Regent::Decide::Containment qw(applied_by containment holding_of);
use Regent::Observe::Snapshot 'FEED_USER';
use Regent::Operation::Part::Feed 'feed';
use Regent::Operation::Part::Replica;
use Regent::Position::File qw(compare_positions position_text reaches);
use Regent::Util::Async    qw(failure_of now poll);
use Regent::Util::Error    qw(error_kind error_text fail);

our @EXPORT_OK = qw(follow level move_up points_at);

use constant STILL_SECONDS => 10;

# By the record of the promotion. Fails with `deferred` for a replica that only needs more time; it is tried again later.
# `verify` gets its row once it has stopped, and may die.
sub follow ($replica, $rescue, %limit) {
    return _off_feed_if_failing($replica, $rescue->record, _follow($replica, $rescue, %limit));
}

# For one that someone else will attach, at the winner's position: it gets all that comes before, and keeps its source.
async sub level ($replica, $rescue, %limit) {
    my $record = $rescue->record;
    if (!$replica->saved->{by_gtid} || !$record->{winner_logs_updates}) {
        my $channel = await $replica->channel;
        await _off_feed_if_failing($replica, $record, _bring_level($replica, $rescue, $channel, %limit));
    }
    return await _leave_feed($replica, $record);
}

# One that is only slow goes on applying what it was fed, and one whose operation is undone is put back by that.
async sub _off_feed_if_failing ($replica, $record, $work) {
    my $error = (await failure_of($work)) // return;
    die $error           if error_kind($error) =~ /\A(?:cancelled|deferred|lock|timeout|unreachable)\z/;
    _note_halt($replica) if error_kind($error) eq 'applier';
    my $stuck = await failure_of(_leave_feed($replica, $record));
    $replica->cluster->log->warning($replica->id . ' still points at the feed: ' . error_text($stuck)) if $stuck;
    die $error;
}

# A change of source clears the applier's error, which is what keeps a monitor from trying the same transaction again.
sub _note_halt ($replica) {
    my $memory = $replica->cluster->memory;
    my $mark   = $memory->data->{behind}{ $replica->id } // return;
    return $memory->mark(behind => $replica->id, { %$mark, halted => 1 });
}

# Where only the lack of ackers fences the old primary, a replica that can log in there would lift that fence.
async sub _leave_feed ($replica, $record) {
    return if index((await $replica->channel)->{user}, FEED_USER) != 0;
    my $is_fence = Regent::Act::Fence::is_sole_proof($record, 'ackers_frozen') && !$record->{skip_repoint};
    return await $replica->restore_channel(parked => $is_fence);
}

async sub _follow ($replica, $rescue, %limit) {
    my ($record, $server) = ($rescue->record, $replica->server);
    my $by_gtid = $replica->saved->{by_gtid};
    my $row     = await _look($replica);
    my $channel = $row->{channel};
    return await $replica->start($record->{winner})
        if points_at($channel, $replica->cluster->server($record->{winner})->config);

    my $error = $channel->{applier} eq 'stopped' && $channel->{applier_error};
    fail(applier => "its applier stopped with error $error->{code}: $error->{text}") if $error && !$limit{ordered};
    fail(diverged => q{it follows another history of the old primary's binlog than the new primary})
        if ($record->{foreign} // {})->{ $replica->id };

    # By GTID it can ask the winner for whatever it lacks, if the winner is there to be asked.
    my $can_ask = $by_gtid && $record->{winner_logs_updates};
    my $grounds = { drained => 1 };
    if ($can_ask && (!$limit{winner_is_down} || !$record->{end} || $record->{beyond_end} || $channel->{delay})) {
        my $must_drain =
               Regent::Operation::Part::Replica::is_stuck_on_fragments($row)
            && $replica->held
            && ((await $replica->goal) // {})->{fragment};
        await $replica->drain(await($replica->goal), %limit) if $must_drain && !$channel->{delay};
        await $server->stop_replication($channel);
        my $stopped = await _look($replica);
        $limit{verify}->($stopped) if $limit{verify};
        $grounds = _grounds_for($stopped, $replica->saved, $record, $limit{ordered});
    }
    else { await _bring_level($replica, $rescue, $channel, %limit) }
    return await $replica->attach($record->{winner}, $grounds, by_gtid => $by_gtid, position => $record->{position});
}

# For a replica without GTIDs whose source, $middle, now replicates from the primary itself. While the applier of
# $middle stands still, the end of its binlog and its place in the primary's are the same point in history.
# $on_hold is awaited before any thread is stopped.
async sub move_up ($replica, $middle, $primary, $on_hold, %limit) {
    await $replica->start($middle->id);
    await _reach($middle,  executed => (await $primary->progress)->{binlog},        %limit);
    await _reach($replica, executed => (await $middle->server->progress)->{binlog}, %limit);

    await $on_hold->();
    await $middle->server->stop_applier($middle->saved);
    my $before = await $middle->channel;
    my $end    = (await $middle->server->progress)->{binlog};
    await _reach($replica, received => $end, %limit, patience => STILL_SECONDS);
    await $replica->freeze(await $replica->channel);
    my $after = await $middle->channel;
    fail(deferred => $middle->id . ' did not stand still')
        if (
        grep { $_->{applier} ne 'stopped' || $_->{applier_error} || $_->{source_id} != $middle->saved->{source_id} }
        $before, $after
        )
        || !$before->{executed}
        || compare_positions($before->{executed},                   $after->{executed})
        || compare_positions((await $replica->channel)->{received}, $end);

    await $middle->server->start_applier($after);
    await $replica->drain({ whole => $end }, %limit);
    return await $replica->attach($primary->id, { drained => 1 }, position => $before->{executed});
}

async sub _reach ($replica, $what, $goal, %limit) {
    my $is_there = async sub {
        $limit{check}->();
        my $channel = await $replica->channel;
        fail(replication => $replica->id . ' has stopped replicating')
            if grep { $_ eq 'stopped' } @$channel{qw(receiver applier)};
        return reaches($channel->{$what}, $goal);
    };
    await poll($limit{patience}, $is_there) or fail(deferred => $replica->id . ' has not caught up');
    return;
}

async sub _bring_level ($replica, $rescue, $channel, %limit) {
    my $record = $rescue->record;
    fail(diverged => q{without GTIDs it cannot be given what the new primary fetched from a replica})
        if $record->{beyond_end};
    _refuse_if_beyond($channel->{executed}, $record) if $channel->{executed};
    if (!$replica->has_goal || $channel->{receiver} ne 'stopped') {
        await $replica->freeze($channel, source_hangs => 1);
        $replica->hold(await _look($replica));
    }
    $replica->place((await $rescue->place_of($replica->row)) // $replica->place) if $replica->is_adrift;
    my $goal = await $replica->goal;
    _refuse_if_beyond($goal->{whole}, $record) if $goal;

    # Collected before the wait, while the donors' logs are still held.
    my $extracts = $goal && await $rescue->extracts_from($goal->{whole});
    my $delayed  = $channel->{delay};
    my $started  = now;
    my %wait     = (
        %limit,
        check => sub {
            $limit{check}->();
            fail(deferred => "it is delayed by $delayed s, and is attached when it has caught up")
                if $delayed && now - $started > 1;
        }
    );
    $channel = await $replica->drain($goal, %wait);
    _refuse_if_beyond($channel->{executed}, $record);
    $extracts //= await $rescue->extracts_from($channel->{executed});

    my $fed = await feed($replica, $channel, $extracts);
    return $fed && await $replica->drain({ whole => $fed }, %wait);
}

async sub _look ($replica) {
    my $row = await $replica->server->observe(quick => 1);
    my ($channel) = grep { $_->{name} eq $replica->saved->{name} } $row->{channels}->@*;
    return { %$row, id => $replica->id, channel => $channel // fail(refused => 'it is no longer a replica') };
}

sub points_at ($channel, $source) {
    return $channel->{port} == ($source->{repl_port} // $source->{port})
        && grep { $channel->{host} eq $_ } grep { defined } @$source{qw(repl_host hostname ip)};
}

sub _refuse_if_beyond ($position, $record) {
    fail(refused  => 'its position in the old primary\'s binlog is not known')     if !$position;
    fail(diverged => 'without GTIDs, no place on the new primary is known for it') if !$record->{end};
    return if reaches($record->{end}, $position);
    return fail(diverged => 'it has reached '
            . position_text($position)
            . ', past '
            . position_text($record->{end})
            . ' where the new primary took over');
}

# What it has applied, the winner must have. What it has only received may go if no client was told of it, or if the
# loss is on record. A feed, parking or a restart leaves the channel without its GTID mode.
sub _grounds_for ($row, $saved, $record, $is_ordered) {
    my $old    = $saved->{source};
    my $own    = { %$row, channel => { $row->{channel}->%*, $saved->%{qw(source by_gtid)} } };
    my $source = { server_id => $saved->{source_id}, uuid => $saved->{source_uuid} };
    my $winner = { $record->%{qw(flavor gtids)}, position => $record->{end}, complete => 1 };
    fail(diverged => 'it has applied transactions of the old primary that the new one lacks')
        if containment($winner, applied_by($own, $old), $source)->{answer} eq 'no';

    my $is_written_off =
           $is_ordered
        || ($record->{missing} // [])->@*
        || ($record->{verdict} // {})->{name} && $record->{verdict}{name} ne 'unknown';
    return { copy => $winner, relay => holding_of($own, $old), primary => $source, written_off => $is_written_off };
}

1;
