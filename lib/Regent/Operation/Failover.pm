package Regent::Operation::Failover;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Replaces a failed primary.

use parent 'Regent::Operation';

use Regent::Act::Fence;
use Regent::Act::Gate;
use Regent::Act::Witness;
use Regent::Decide::Containment 'progress_of';
use Regent::Decide::Verdict qw(doubt_about_winner verdict);
use Regent::Decide::Failover 'plan_failover';
use Regent::Decide::Topology qw(find_primary is_up no_primary_text row_of source_of);

use Regent::Observe::Examination;
use Regent::Observe::Histories 'survey_relay_logs';
use Regent::Operation::Part::Ackers;
use Regent::Operation::Part::CatchUp;
use Regent::Operation::Part::Confirmation;
use Regent::Operation::Part::Freeze;
use Regent::Operation::Part::OwnWrites;
use Regent::Operation::Part::Promotion;
use Regent::Operation::Part::Replicas;
use Regent::Operation::Part::Rescue;
use Regent::Position::File 'position_text';
use Regent::Util::Async qw(background failure_of now value_within);
use Regent::Util::Error qw(error_kind error_text fail);
use Regent::Util::Printable 'counted';

# `snapshot` starts as the one on which the diagnosis was made.
use Class::Tiny 'snapshot', {
    examination => sub ($self) { _examination($self->cluster, $self->record->{primary}) },
    gate        => sub ($self) {
        Regent::Act::Gate->new(cluster => $self->cluster, record => $self->record, skip => $self->record->{primary});
    },
    fence  => sub ($self) { Regent::Act::Fence->new(gate => $self->gate) },
    freeze => sub ($self) { Regent::Operation::Part::Freeze->new(operation => $self) },
    rescue => sub ($self) { Regent::Operation::Part::Rescue->new(cluster => $self->cluster, record => $self->record) },
    catch_up     => sub ($self) { Regent::Operation::Part::CatchUp->new(operation => $self) },
    confirmation => sub ($self) { Regent::Operation::Part::Confirmation->new(operation => $self) },
    promotion    => sub ($self) { Regent::Operation::Part::Promotion->new(operation => $self) },
    own_writes   => sub ($self) { Regent::Operation::Part::OwnWrites->new(operation => $self) },
    ackers       => sub ($self) { Regent::Operation::Part::Ackers->new(operation => $self) },
    replicas     => sub ($self) { Regent::Operation::Part::Replicas->new(operation => $self) },
};

sub kind ($self) { return 'failover' }

sub steps ($self) {
    return qw(lock freeze decide fence collect power_off catch_up park confirm promote open repoint events proxies);
}

async sub for_diagnosis ($class, $examination, $diagnosis, %request) {
    my $obstacles = Regent::Operation::Part::Freeze::search_for_obstacles($examination->cluster, $diagnosis->{snapshot},
        $examination->id);
    my $host = await $examination->host_facts($diagnosis->{snapshot}, answers => $diagnosis->{answers} ? 1 : 0);
    my $self = $class->create(
        $examination->cluster, %request,
        primary     => $examination->id,
        host        => $host,
        diagnosis   => { $diagnosis->%{qw(name reason)} },
        detected_in => 0 + sprintf('%.4f', now - $examination->quiet_since),
    );
    $self->snapshot($diagnosis->{snapshot});
    $self->examination($examination);
    $self->freeze->obstacles($obstacles);
    return $self;
}

async sub for_operator ($class, $cluster, %request) {
    my ($primary, $why) = find_primary(await $cluster->snapshot(patience => 3));
    fail(refused => no_primary_text($why)) if !$primary;
    fail(refused => "the primary is now $primary->{id}, not $request{primary}. See 'regent status'")
        if ($request{primary} // $primary->{id}) ne $primary->{id};

    my $examination = _examination($cluster, $primary->{id});
    my $diagnosis   = await $examination->confirm_death($primary);
    await survey_relay_logs($cluster, $diagnosis->{snapshot}, $primary->{id});
    return await $class->for_diagnosis(
        $examination, $diagnosis,
        manual => 1,
        %request{qw(to accept_loss skip_repoint)}
    );
}

# For --dry-run.
sub first_plan ($self) { return { $self->plan($self->snapshot)->%*, diagnosis => $self->record->{diagnosis} } }

sub _examination ($cluster, $id) {
    my $witness = Regent::Act::Witness->new(cluster => $cluster, manual => 1);
    return Regent::Observe::Examination->new(cluster => $cluster, id => $id, witness => $witness);
}

# What was known of the old primary counts as it stood when its replicas were frozen.
sub plan ($self, $snapshot, %more) {
    my $record      = $self->record;
    my $is_underway = !!$record->{replicas};
    my $view        = $is_underway ? { %$snapshot, watched => $record->{watched} && $record->{primary} } : $snapshot;
    return plan_failover(
        $view, row_of($snapshot, $record->{primary}),
        $record->%{qw(manual to accept_loss excluded lossy)},
        host        => { $record->{host}->%*, $record->{forgoes_feed} ? (binlog => 0) : () },
        any_history => $record->{diagnosis}{name} eq 'rewound',
        underway    => $is_underway,
        %more
    );
}

# The row of the replica that would win if the winner gave up.
sub runner_up ($self) {
    my $record = $self->record;
    my $plan = $self->plan($self->snapshot, excluded => { $record->{excluded}->%*, $record->{winner} => 'it gave up' });
    return $plan->{winner} && !$plan->{refusals}->@* ? row_of($self->snapshot, $plan->{winner}) : undef;
}

# A refusal that can be seen now is made now, before anything has been touched.
async sub step_lock ($self) {
    my ($record, $snapshot) = ($self->record, $self->snapshot);
    await survey_relay_logs($self->cluster, $snapshot, $record->{primary});

    # The evidence may have lapsed since the snapshot was taken.
    $snapshot->{watched} = undef if !$self->cluster->watch->holds($record->{primary});
    my $plan = $self->plan($snapshot);
    $self->refuse_if($plan->{refusals});
    await $self->take_locks($snapshot, $plan->{replicas}->@*);

    @$record{qw(replicas voters votes)} = @$plan{qw(replicas voters votes)};
    @$record{qw(fences excluded)}       = ([], {});
    @$record{qw(lease guard_voters assured assured_from)} =
        $self->memory->data->@{qw(guard guard_voters assured assured_from)};
    $record->{watched} = ($snapshot->{watched} // '') eq $record->{primary} ? $self->cluster->watch->evidence : undef;
    $self->promotion->record_settings($snapshot, row_of($snapshot, $record->{primary})->{remembered} // {});
    $self->own_writes->record_stopped($snapshot);
    await $self->save;
    return "promotion $record->{number}, " . counted(scalar $plan->{replicas}->@*, 'replica') . ' locked';
}

async sub step_freeze ($self) {
    my $record = $self->record;
    $self->{last_probe} = background($self->examination->answers) if !$record->{winner} && !$record->{host}{answers};
    await Regent::Act::Fence::close_strays($self->cluster, $self->snapshot, @$record{qw(primary to)});
    await $self->freeze->freeze($self->snapshot);
    await $self->_look;
    await $self->freeze->exclude_past_the_cut if $record->{diagnosis}{name} eq 'rewound' && $record->{host}{answers};
    return join ', ', map { $_->id . ' at ' . position_text(progress_of($_->row)) } $self->rescue->replicas->@*;
}

async sub step_decide ($self) {
    my $record = $self->record;
    if (my $probe = delete $self->{last_probe}) {
        $record->{host}{answers} = await $probe;
        fail(refused => "$record->{primary} answers again; see 'regent status'") if $record->{host}{answers};
        $self->confirmation->probed_at(now);
    }

    my $plan = $self->plan($self->snapshot);
    if (!$plan->{winner} && $record->{unfed} && !$record->{forgoes_feed}) {
        $self->catch_up->forgo_feed;
        $plan = $self->plan($self->snapshot);
    }
    if (!$plan->{winner} && $record->{accept_loss} && !$record->{lossy}++) {
        delete $record->{excluded}->@{ ($record->{short} // [])->@* };
        $plan = $self->plan($self->snapshot);
    }
    $self->refuse_if($plan->{refusals});
    delete $record->{peer};
    @$record{qw(winner reason passed_over semisync warnings)} = @$plan{qw(winner reason passed_over semisync warnings)};
    $record->{holes} = doubt_about_winner($self->snapshot, @$record{qw(winner primary)});
    $self->promotion->record_absent($self->snapshot);
    $record->{absent} = { $record->{absent}->%*, $self->freeze->failures->%* };
    $self->log->info("$_ is passed over: $plan->{passed_over}{$_}") for sort keys $plan->{passed_over}->%*;
    return "$plan->{winner} is elected: $plan->{reason}";
}

async sub step_fence ($self) {
    my $record = $self->record;
    $self->enter('closing');
    await $self->save;
    await $self->gate->withdraw($self->promotion->change) if !$record->{withdrawn};
    $record->{withdrawn} = 1;
    await $self->fence->close_primary;
    return $self->fence->text;
}

async sub step_collect ($self) {
    $self->catch_up->look_at_winner;
    return ($self->record->{winner} . ' follows an earlier history of the binlog', 'decide')
        if await $self->freeze->find_stranded;
    return await $self->catch_up->collect;
}

# After the rescue, since a host that is powered off has no binlog to read.
async sub step_power_off ($self) {
    my ($record, $fence) = ($self->record, $self->fence);
    if ($self->server($record->{primary})->config->{shutdown_script} && !$fence->holds('powered_off')) {
        await $fence->power_off($self->promotion->change);
        return $fence->text;
    }
    return if $fence->is_proved;
    fail(refused => "$record->{primary} could not be fenced. Stop it, and run 'regent failover'")
        if $record->{host}{answers} || $self->cluster->config->get('require_fence');
    await $fence->wait_out_lease($self->freeze->since)
        if $self->freeze->holds_majority_of(($record->{guard_voters} // [])->@*);
    return $fence->text;
}

sub step_catch_up ($self) { return $self->catch_up->apply }

# Where nothing else fences the old primary, its ackers are parked while the failover can still be refused.
async sub step_park ($self) {
    return if !$self->fence->rests_on('ackers_frozen') || $self->record->{skip_repoint};
    my ($text, @lost) = await $self->freeze->park_ackers($self->snapshot);
    return $text if !@lost;
    await $self->_look;
    return ($text, 'decide');
}

sub step_confirm ($self) {
    $self->{last_look} = $self->_take_last_look;
    return $self->confirmation->before_promotion;
}

# The locks and the winner's position are read while the old primary is being confirmed dead.
sub _take_last_look ($self) {
    my $reading = Future->needs_all($self->gate->confirm->then_done, $self->promotion->winner->observe_beside);
    return { at => now, winner => background($reading) };
}

async sub step_promote ($self) {
    my ($record, $promotion, $ackers) = ($self->record, $self->promotion, $self->ackers);
    if ($self->can_be_undone) {
        my $look = delete $self->{last_look};
        $look = $self->_take_last_look if !$look || now > $look->{at} + Regent::Act::Gate::FRESH_SECONDS;
        my ($winner) = await Future->needs_all($look->{winner}, $self->gate->clear_to_open($record->{winner}));
        return (undef, 'confirm') if $self->confirmation->is_stale && !$self->{was_reconfirmed}++;
        await $promotion->record_position($winner);
        $self->enter('promoting');
        await $self->save;
        $self->{is_unopened} = 1;
    }
    elsif (my @way_back = await $self->confirmation->before_opening) { return @way_back }

    # Should the winner restart, it would be an acker of the old primary again.
    await $promotion->park_winner if $self->fence->rests_on('ackers_frozen');
    my $text = 'replicas attach at ' . position_text($record->{position});
    return $text if !$ackers->are_wanted;
    await $promotion->winner->set_semisync($record->{wanted_semisync});
    $self->{is_unopened} = 0;
    $promotion->adopt_winner;
    my $attached = await $ackers->attach($ackers->PATIENCE, $ackers->start_moves);
    return "$text; acknowledged by " . counted($attached, 'replica');
}

async sub step_open ($self) {
    my @way_back = await $self->confirmation->before_opening;
    return @way_back ? @way_back : await $self->promotion->open_winner;
}

async sub step_repoint ($self) {
    my $record   = $self->record;
    my $dropping = background(failure_of($self->promotion->drop_old_channel));
    await $self->catch_up->end_haste;
    $self->note("$record->{primary} is not fenced: if it is alive, clients that reach it can still write there")
        if !$record->{fences}->@*;
    $record->{verdict} = verdict($record);
    $self->note("transactions were lost: $record->{verdict}{reason}") if $record->{verdict}{name} eq 'lost';
    $self->cluster->learning->note_verdict($record);
    my $cooling = background($self->_start_cooldown);
    my $text    = await $self->replicas->repoint;
    await $cooling;
    await $self->own_writes->look_for_skipped;
    my $error = await $dropping;
    $self->note("$record->{winner} keeps its channel to $record->{primary}: " . error_text($error))
        if $error && !$record->{winner_lost};
    return $text;
}

# The cooldown is against a cause that crashes each new primary. One that was shut down has shown none.
async sub _start_cooldown ($self) {
    my ($record, $memory) = ($self->record, $self->memory);
    return if !$record->{opened} || $record->{manual};
    my $earlier = $memory->data->{last_failover};
    $memory->set(last_failover => $record->{started} + $record->{opened_after});

    my $last_seen = $record->{last_seen}{binlog};
    return if $record->{diagnosis}{name} ne 'crashed' || !$record->{host}{binlog} || !$last_seen;
    my @binlog = (directories => $record->{host}{directories}, server_id => $record->{source_id}, from => $last_seen);
    my $found  = await value_within(1, $self->cluster->node($record->{primary})->call(was_shut_down => @binlog));
    return $found && $found->{is_so} && $memory->set(last_failover => $earlier);
}

sub step_events  ($self) { return $self->promotion->move_events }
sub step_proxies ($self) { return $self->traffic->finish }

async sub take_over ($self, $snapshot, $recovery) {
    my ($record, $cluster) = ($self->record, $self->cluster);
    $self->snapshot($snapshot);

    # A manager in the minority must not take a new number, which would shut out the one that can act.
    await $self->gate->confirm_locks if $self->can_be_undone;
    await $self->take_locks($snapshot, grep { $self->server($_)->is_locked } $record->{replicas}->@*);
    $record->{host}{answers} = 1 if is_up(row_of($snapshot, $record->{primary}));
    return                       if $recovery->{action} eq 'undo';

    $self->rescue->forget_lost_files;
    if (!$self->can_be_undone) {
        my $old = row_of($snapshot, $record->{primary});
        $self->confirmation->is_old_attached($old->{read_only} && source_of($old) eq $record->{winner});
        await $self->promotion->stop_old_channel($snapshot);
        return await $self->_look;
    }
    $cluster->watch->inherit($record->{watched}, $record->{primary});
    $record->{watched} = undef if !$cluster->watch->holds($record->{primary});
    $record->{host} = await $self->examination->host_facts($snapshot, answers => await $self->examination->answers(1));
    return await $self->catch_up->leave_peer;
}

# If the trouble is the winner's, another replica may do.
async sub recover ($self, $error) {
    my ($record, $kind) = ($self->record, error_kind($error));
    my $is_winners =
        $self->{current} =~ /\A(?:collect|catch_up)\z/ || $self->{current} eq 'promote' && $self->{is_unopened};
    return 'repoint'
        if !$is_winners
        && $self->{current} =~ /\A(?:promote|open)\z/
        && !$self->can_be_undone
        && await $self->promotion->is_winner_lost;
    die $error if !$is_winners || $kind =~ /\A(?:bug|cancelled|mismatch|store)\z/ || $record->{refusals};
    await $self->gate->confirm;
    $self->leave_promoting;
    my $reason = $record->{excluded}{ $record->{winner} } = 'it could not catch up: ' . error_text($error);
    push $record->{short}->@*, $record->{winner} if $kind ne 'applier';
    push $record->{unfed}->@*, $record->{winner} if $kind eq 'feed';
    $self->log->warning("$record->{winner}: $reason");
    await failure_of($self->catch_up->leave_peer);
    await $self->catch_up->end_haste;
    await $self->_look;
    return 'decide';
}

async sub undo ($self, $error) {
    my $record = $self->record;
    if (!$self->can_be_undone) {
        $self->promotion->adopt_winner;
        return 'failed';
    }
    await $self->gate->confirm;
    await $self->catch_up->end_haste;
    await $self->replicas->put_back(source_alive => $record->{host}{answers});
    $self->memory->set(closed => $self->promotion->closure) if $self->has_reached('closing');
    return 'failed' if $record->{irreversible} || $record->{withdrawn} || $record->{notes}->@*;
    return $record->{winner} ? 'undone' : 'refused';
}

sub conclude ($self) {
    my $record = $self->record;
    $self->note(
        "$_ may still have the relaxed durability of a catch-up: check sync_binlog and innodb_flush_log_at_trx_commit")
        for $record->{mismatch} ? sort keys(($record->{hastened} // {})->%*) : ();
    $self->cluster->alert(obstacle => undef);
    background($_->call('release')->else_done) for grep { $_->is_ready } $self->cluster->all_nodes;
    return Future->done;
}

# The rules against losing data may have been waived on the strength of a binlog that then could not be read.
sub refuse_loss ($self) {
    my $refusals = $self->plan($self->snapshot)->{refusals};
    return $self->refuse_if([grep { $_->{code} eq 'lone_acker' || $_->{code} eq 'max_loss' } @$refusals]);
}

async sub _look ($self) { return $self->snapshot(await $self->freeze->look) }

1;
