package Regent::Operation::Failover;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Replaces a failed primary. The record starts with: primary, diagnosis, host (see Regent::Observe::Examination), and
# the request (manual, to, accept_loss).

use parent 'Regent::Operation::Part::CatchUp';

use Regent::Act::Fence;
use Regent::Decide::Election 'progress_of';
use Regent::Decide::Failover 'plan_failover';
use Regent::Decide::Topology qw(find_primary row_of);
use Regent::Decide::Verdict 'verdict';
use Regent::Observe::Examination;
use Regent::Position::File 'position_text';
use Regent::Util::Async qw(background failure_of now settle_all within);
use Regent::Util::Error qw(error_kind error_text fail);

# `snapshot` starts as the one on which the diagnosis was made.
use Class::Tiny 'snapshot', {
    examination =>
        sub ($self) { Regent::Observe::Examination->new(cluster => $self->cluster, id => $self->record->{primary}) }
};

use constant { FREEZE_SECONDS => 3, PARK_SECONDS => 0.25, MOST_RETURNS => 5 };

sub kind ($self) { return 'failover' }

sub steps ($self) {
    return qw(lock freeze decide fence collect power_off catch_up park confirm promote open repoint events);
}

async sub for_diagnosis ($class, $examination, $diagnosis, %request) {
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
    return $self;
}

async sub for_operator ($class, $cluster, %request) {
    my ($primary, $why) = find_primary(await $cluster->snapshot(patience => 3));
    fail(refused => "cannot tell which server is the primary: $why") if !$primary;
    fail(refused => "the primary is $primary->{id}, not $request{primary}")
        if ($request{primary} // $primary->{id}) ne $primary->{id};

    my $examination = Regent::Observe::Examination->new(cluster => $cluster, id => $primary->{id});
    my $diagnosis   = await $examination->confirm_death($primary);
    return await $class->for_diagnosis(
        $examination, $diagnosis,
        manual => 1,
        %request{qw(to accept_loss skip_repoint)}
    );
}

# For --dry-run.
sub first_plan ($self) { return { $self->plan($self->snapshot)->%*, diagnosis => $self->record->{diagnosis} } }

sub can_be_undone ($self) { return !$self->record->{position} }

sub fence ($self) {
    return $self->{fence} //= Regent::Act::Fence->new(cluster => $self->cluster, record => $self->record);
}

# A refusal that can be seen now is made now, before anything has been touched.
async sub step_lock ($self) {
    my ($record, $snapshot) = ($self->record, $self->snapshot);
    my $plan = $self->plan($snapshot);
    $self->refuse_if($plan->{refusals});
    await $self->take_locks($plan->{replicas}->@*);

    my $memory = $self->memory->data;
    @$record{qw(replicas voters votes fences excluded)} = (@$plan{qw(replicas voters votes)}, [], {});
    @$record{qw(lease guard_voters assured_from)}       = @$memory{qw(guard guard_voters assured_from)};
    $self->record_settings($snapshot, row_of($snapshot, $record->{primary}));
    await $self->save;
    return "promotion $record->{number}, " . @{ $plan->{replicas} } . ' replicas locked';
}

async sub step_freeze ($self) {
    my $record = $self->record;
    my @rows   = grep { $_->{channel} } map { row_of($self->snapshot, $_) } $record->{replicas}->@*;
    my $hangs  = $record->{diagnosis}{name} ne 'crashed';
    $self->{last_probe} = background($self->examination->answers) if !$record->{winner} && !$record->{host}{answers};
    my @errors = await settle_all(
        map {
            within(
                FREEZE_SECONDS,
                $self->replica($_->{id})->freeze($_->{channel}, source_hangs => $hangs),
                'it was not frozen'
            )
        } @rows
    );
    $self->{unfrozen}  = { map { $errors[$_] ? ($rows[$_]{id} => error_text($errors[$_])) : () } 0 .. $#rows };
    $self->{frozen_at} = now;
    await $self->_look;
    return join ', ', map { $_->id . ' at ' . position_text(progress_of($_->row)) } $self->rescue->replicas->@*;
}

async sub step_decide ($self) {
    my $record = $self->record;
    fail(refused => "$record->{primary} answers again")
        if !$record->{winner}
        && !$record->{host}{answers}
        && ($record->{host}{answers} = await $self->{last_probe});

    $self->{probed_at} = now if !$record->{winner};

    my $plan = $self->plan($self->snapshot);
    if (!$plan->{winner} && $record->{accept_loss} && !$record->{lossy}++) {
        delete $record->{excluded}->@{ ($record->{short} // [])->@* };
        $plan = $self->plan($self->snapshot);
    }
    $self->refuse_if($plan->{refusals});
    delete $record->{peer};
    @$record{qw(winner reason passed_over semisync)} = @$plan{qw(winner reason passed_over semisync)};
    $self->record_absent($self->snapshot);
    $record->{absent}{$_} = $self->{unfrozen}{$_} for keys $self->{unfrozen}->%*;
    $self->log->info("$_ is passed over: $plan->{passed_over}{$_}") for sort keys $plan->{passed_over}->%*;
    return "$plan->{winner} is elected: $plan->{reason}";
}

async sub step_fence ($self) {
    my $record = $self->record;
    $record->{withdrawing} = 1;
    await $self->save;
    if (!$record->{withdrawn}) {
        await $self->_confirm_lock;
        await $self->cluster->routes->withdraw($self->change);
        $record->{withdrawn} = 1;
    }
    await $self->_confirm_lock if $record->{host}{process} ne 'gone';
    await $self->fence->close_primary;
    return $self->fence->text;
}

# After the rescue, since a host that is powered off has no binlog to read.
async sub step_power_off ($self) {
    my ($record, $fence) = ($self->record, $self->fence);
    if ($self->server($record->{primary})->config->{shutdown_script} && !$fence->holds('powered_off')) {
        await $self->_confirm_lock;
        $record->{irreversible} = 1;
        my $code = await $self->cluster->routes->power_off($self->change);
        $fence->add(
            powered_off => $code ? 'shutdown_script ended its process' : 'shutdown_script powered its host off');
        @{ $record->{host} }{qw(binlog reachable answers)} = (0, 0, 0) if !$code;
        return $fence->text;
    }
    return if $fence->is_proved;
    fail(refused => "$record->{primary} could not be fenced")
        if $record->{host}{answers} || $self->cluster->config->get('require_fence');
    await $fence->wait_out_lease($self->{frozen_at}) if $self->_majority_is_frozen;
    return $fence->text;
}

# A stopped receiver starts again when its server does. Where nothing else fences the old primary, its ackers are
# therefore parked while the failover can still be refused. One that is lost by now counts as never frozen.
async sub step_park ($self) {
    my $record = $self->record;
    return if !$self->fence->rests_on('ackers_frozen') || $record->{skip_repoint};
    my @ids = grep { $_ ne $record->{winner} && !$self->{unfrozen}{$_} && $record->{channels}{$_} }
        grep { row_of($self->snapshot, $_)->{locked} } $record->{semisync}{ackers}->@*;
    my @errors =
        await settle_all(map { within(FREEZE_SECONDS, $self->replica($_)->park(PARK_SECONDS), 'no answer') } @ids);
    my %error = map { $errors[$_] ? ($ids[$_] => $errors[$_]) : () } 0 .. $#ids;

    if (my @lost = grep { error_kind($error{$_}) !~ /\A(?:deferred|applier|sql)\z/ } sort keys %error) {
        $self->{unfrozen}{$_} = error_text($error{$_}) for @lost;
        await $self->_look;
        return (join(', ', @lost) . ' could not be parked', 'decide');
    }
    return join(', ', map { $error{$_} ? "$_ is only frozen: " . error_text($error{$_}) : "$_ is parked" } @ids)
        || undef;
}

# A supervisor may have restarted the old primary meanwhile, and clients may have written to it.
async sub step_confirm ($self) {
    my ($record, $fence) = ($self->record, $self->fence);
    my $was_just_silent =
           $fence->holds('ackers_frozen')
        && $record->{diagnosis}{name} eq 'silent'
        && now < ($self->{probed_at} // 0) + 0.25;
    return
           if !$record->{host}{reachable}
        && !$record->{host}{answers}
        && ($fence->holds('powered_off') || $was_just_silent);
    my $answers = $fence->holds('demoted') ? Future->done(0) : $self->examination->answers;
    my $gained  = $record->{collected} && !$record->{peer} && !$record->{starved} ? await $self->rescue->extend : 0;
    my $is_back = await $answers;
    await $self->_compare_with_demoted                   if $fence->holds('demoted') && !$gained;
    return "$record->{primary} has written nothing more" if !$is_back                && !$gained;

    fail(refused => "$record->{primary} keeps coming back") if ++$record->{returns} > MOST_RETURNS;
    $record->{host} = await $self->examination->host_facts($self->snapshot, answers => $is_back);
    return ("$record->{primary} " . ($is_back ? 'is back' : 'has written more'), 'fence');
}

# A primary that answers, and has transactions that could not be collected, is better reopened than replaced.
async sub _compare_with_demoted ($self) {
    my $record = $self->record;
    my $later =
        $record->{end}
        ? await $self->server($record->{primary})->transactions_after($record->{end})
        : ['an unknown place'];
    return if !@$later;
    my $text = "$record->{primary} is back, with transactions from $later->[0] on that could not be collected";
    fail(refused => $text)
        if !$record->{position} && !$record->{accept_loss} && $record->{diagnosis}{name} ne 'rewound';
    return push $record->{missing}->@*, $text;
}

async sub step_promote ($self) {
    my ($record, $winner) = ($self->record, $self->winner);
    if (!$record->{position}) {
        await $self->_confirm_lock;
        await $self->record_position;
        await $self->save;
        $self->{is_unopened} = 1;
    }
    my $channel = $record->{channels}{ $record->{winner} };
    await $winner->forget_source($channel)
        if !$winner->config->{skip_reset_slave} && !$record->{skip_repoint} && grep { $_->{name} eq $channel->{name} }
        (await $winner->channels)->@*;

    my $text = 'replicas attach at ' . position_text($record->{position});
    return $text if !$self->wants_ackers;
    await $winner->set_semisync($record->{wanted_semisync});
    $self->{is_unopened} = 0;
    $self->adopt_winner;
    my $ackers = await $self->attach_ackers($self->ACKER_SECONDS,
        map { $self->move($_) } grep { !$self->{unfrozen}{$_} } $self->acker_ids);
    return "$text; $ackers semi-sync ackers attached";
}

sub other_replicas ($self) {
    return grep { !$self->record->{absent}{$_} } $self->SUPER::other_replicas;
}

# Before a winner was chosen, the failover is undone and decided afresh; after that, it goes on.
async sub step_take_over ($self) {
    my ($record, $cluster) = ($self->record, $self->cluster);
    $self->snapshot(await $cluster->snapshot);
    $self->check_journal_against($self->snapshot, !!$record->{position});
    await $self->_confirm_lock if !$record->{position};
    await $self->take_locks(grep { $self->server($_)->is_locked } $record->{replicas}->@*);
    fail(cancelled => 'the manager stopped before a winner was chosen') if !$record->{winner};

    my $answers = await $self->examination->answers(1);
    $record->{host} = await $self->examination->host_facts($self->snapshot, answers => $answers)
        if !$record->{position} || $answers;
    $self->rescue->forget_lost_files;
    if ($record->{position}) {
        await $self->_look;
        if ($answers) {
            await $self->fence->close_primary;
            await $self->_compare_with_demoted
                if $self->fence->holds('demoted') && !$record->{semisync}{proves_nothing_lost};
        }
        return ('the winner may already take writes', $record->{opened} ? 'repoint' : 'promote');
    }
    await $self->leave_peer;
    await $self->step_freeze;

    return ('the winner had not been opened', 'decide');
}

# If the trouble is the winner's, another replica may do.
async sub recover ($self, $error) {
    my ($record, $kind) = ($self->record, error_kind($error));
    my $is_winners =
        $self->{current} =~ /\A(?:collect|catch_up)\z/ || $self->{current} eq 'promote' && $self->{is_unopened};
    die $error if !$is_winners || $kind =~ /\A(?:bug|cancelled|mismatch|store)\z/ || $record->{refusals};
    await $self->_confirm_lock;
    delete @$record{qw(position gtids)};
    my $reason = $record->{excluded}{ $record->{winner} } = 'it could not catch up: ' . error_text($error);
    push $record->{short}->@*, $record->{winner} if $kind ne 'applier';
    $self->log->warning("$record->{winner}: $reason");
    await failure_of($self->leave_peer);
    await $self->end_haste;
    await $self->_look;
    return 'decide';
}

async sub undo ($self, $error) {
    my $record = $self->record;
    if ($record->{position}) {
        $self->adopt_winner;
        return 'failed';
    }
    await $self->_confirm_lock;
    await $self->end_haste;
    await $self->put_replicas_back(source_alive => $record->{host}{answers});
    $self->memory->set(closed => { operation => $record->{id}, semisync => $record->{wanted_semisync} })
        if $record->{withdrawing};
    return
           $record->{irreversible}
        || $record->{withdrawn}
        || $record->{notes}->@* ? 'failed' : $record->{winner} ? 'undone' : 'refused';
}

async sub step_repoint ($self) {
    my $record = $self->record;
    await $self->end_haste;
    $self->note("$record->{primary} is not fenced: if it is alive, clients that reach it can still write there")
        if !$record->{fences}->@*;
    $record->{verdict} = verdict($record);
    $self->note("transactions were lost: $record->{verdict}{reason}") if $record->{verdict}{name} eq 'lost';
    $self->memory->set(last_failover => $record->{started} + $record->{opened_after}) if !$record->{manual};
    return await $self->SUPER::step_repoint;
}

sub conclude ($self) {
    my $record = $self->record;
    $self->note(
        "$_ may still have the relaxed durability of a catch-up: check sync_binlog and innodb_flush_log_at_trx_commit")
        for $record->{mismatch} ? sort keys(($record->{hastened} // {})->%*) : ();
    background($_->call('release')->else_done) for grep { $_->is_ready } $self->cluster->all_nodes;
    return Future->done;
}

sub plan ($self, $snapshot) {
    my $record = $self->record;
    return plan_failover(
        $snapshot,
        row_of($snapshot, $record->{primary}),
        $record->%{qw(manual to accept_loss excluded lossy host)}
    );
}

# Reads the frozen replicas. One whose receiver still runs is not frozen, and counts as unreachable.
async sub _look ($self) {
    my $record   = $self->record;
    my $snapshot = $self->snapshot(await $self->cluster->snapshot(quick => 1, skip => $record->{primary}));
    my %is_part  = map { $_ => 1 } $record->{replicas}->@*;
    my @frozen;
    for my $row (grep { ($_->{channel} // {})->{source} && $_->{channel}{source} eq $record->{primary} }
        $snapshot->{servers}->@*)
    {
        my $trouble = $self->{unfrozen}{ $row->{id} }
            // (!$is_part{ $row->{id} } || $row->{channel}{receiver} ne 'stopped') && 'it was not frozen';
        if ($trouble) { @$row{qw(state error locked channel)} = ('down', $trouble, 0, undef); next }
        push @frozen, $self->replica($row->{id});
        $frozen[-1]->hold($row);
    }
    $self->rescue->replicas(\@frozen);
    return;
}

sub _confirm_lock ($self) {
    my $record = $self->record;
    my @ids    = $record->{votes} ? $record->{voters}->@* : $record->{replicas}->@*;
    return $self->cluster->lock->confirm($record->{votes} || 1, map { $self->server($_) } @ids);
}

sub _majority_is_frozen ($self) {
    my %is_frozen = map { $_->id => 1 } $self->rescue->replicas->@*;
    my @voters    = ($self->record->{guard_voters} // [])->@*;
    return 2 * (grep { $is_frozen{$_} } @voters) > @voters;
}

1;
