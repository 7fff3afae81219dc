package Regent::Operation::Reopen;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Opens the primary again after it restarted read-only, or after a guard or an operation left it closed.
# Each step can be repeated from what the cluster's memory holds, so it needs no journal until it is done.
# The record starts with `primary`, and `on_word` if an operator has taken the risks.

use parent 'Regent::Operation';

use Regent::Act::Fence;
use Regent::Decide::Diagnosis 'diagnose_restart';
use Regent::Decide::Reopening qw(plan_reopening why_not_reopen);
use Regent::Decide::SemiSync 'ackers_lacking';
use Regent::Decide::Topology qw(find_primary followers is_up row_of);
use Regent::Observe::Restart 'examine_primary';
use Regent::Operation::Part::Owed 'owe_semisync';
use Regent::Operation::Part::Reconnection 'reconnect';
use Regent::Operation::Publish;
use Regent::Util::Async qw(failure_of settle_all);
use Regent::Util::Error qw(error_text fail);

sub kind  ($self) { return 'reopen' }
sub steps ($self) { return qw(lock open) }

# For an operator, who may leave it to the servers to show which is the primary.
async sub plan ($self) {
    my $snapshot = $self->{snapshot} = await $self->cluster->snapshot(patience => 3);
    my ($primary, $why) = find_primary($snapshot);
    my $id = $self->record->{primary} //= $primary && $primary->{id};
    fail(refused => "cannot tell which server is the primary: $why. Name it: 'regent reopen SERVER'") if !$id;
    my $row = row_of($snapshot, $id);
    fail(refused => "$id cannot be reached: $row->{error}. Start it, or run 'regent failover'") if !is_up($row);
    await $self->cluster->start_nodes;
    $self->{restart} = await examine_primary($self->cluster, $snapshot, $row);
    return plan_reopening($snapshot, $row, $primary, $self->{restart});
}

async sub _prove ($self) {
    my $id        = $self->record->{primary};
    my $snapshot  = $self->{snapshot} = await $self->cluster->snapshot;
    my ($primary) = find_primary($snapshot);
    fail(refused => "$id is no longer a reachable primary. See 'regent status'")
        if !$primary || $primary->{id} ne $id || !is_up($primary);

    $self->{restart} = await examine_primary($self->cluster, $snapshot, $primary);
    my $diagnosis = diagnose_restart($snapshot, $primary, $self->{restart});
    my $why =
        $diagnosis->{fail_over} ? "$diagnosis->{reason}. See 'regent status'" : why_not_reopen($snapshot, $primary);
    return $why && fail(refused => "$id stays read-only: $why");
}

async sub _take_word ($self) {
    my $plan = await $self->plan;
    $self->refuse_if($plan->{refusals});
    return $self->record->{warnings} = $plan->{warnings};
}

async sub step_lock ($self) {
    my $record = $self->record;
    await($record->{on_word} ? $self->_take_word : $self->_prove);
    my ($id, $snapshot) = ($record->{primary}, $self->{snapshot});

    # Commits that wait for an acker may be what keeps the binlog from being read, so this comes first.
    my @waiting = grep { $_->{channel}{receiver} eq 'connecting' && $_->{channel}{applier} eq 'running' }
        followers($snapshot, $id);
    await settle_all(map { reconnect($self->gate, $_) } @waiting);
    fail(refused => "$id stays read-only until it shows its binlog; its commits may be waiting for an acker."
            . q{ Bring one back, or run 'regent reopen'})
        if !$self->{restart}{sizes} && !$record->{on_word};
    await $self->take_locks($snapshot, $id);
    await Regent::Act::Fence::close_strays($self->cluster, $snapshot, $id);
    return "no replica has more than $id" if !$record->{on_word};
    $self->_note_word(row_of($snapshot, $id));
    return "$id is opened on the operator's word";
}

sub _note_word ($self, $row) {
    my ($memory, $snapshot, $id) = ($self->memory, $self->{snapshot}, $row->{id});
    my @in_doubt = grep { $_->{code} =~ /\A(?:may_have_more|rewound)\z/ } $self->record->{warnings}->@*;
    $memory->mark(doubted => $_->{id}, "it was away when $id was reopened, and may have writes which that one lost")
        for @in_doubt ? grep { !is_up($_) } $snapshot->{servers}->@* : ();
    $memory->mark($_ => $id, undef) for qw(deposed behind rewinds);
    return if ($memory->data->{primary} // '') eq $id;

    my $former = $memory->data->{primary};
    $self->cluster->learning->follow_change($snapshot, $row);
    return $former && $memory->set(unpublished => { from => $former });
}

async sub step_open ($self) {
    my ($id, $memory) = ($self->record->{primary}, $self->memory);
    my ($server, $row) = ($self->server($id), row_of($self->{snapshot}, $id));
    my $before   = $row->{remembered}      // {};
    my $closed   = $memory->data->{closed} // { semisync => $before->{semisync} // $row->{semisync} };
    my $semisync = $self->_attainable($row, $closed->{semisync});
    $memory->set(closed => $closed);
    await $memory->save;

    # A winner's channel is taken away only after it is opened. If it crashed in between, it is back in a ring.
    await $self->gate->forget_source($id, $row->{channel}, { source_has_all => 1 })
        if $row->{channel} && !$before->{channel};

    # First, since commits that wait for an acker can hold up any other statement.
    await $server->set_semisync($semisync) if $semisync && $row->{semisync}{available};
    await $server->let_applier_write;
    await $self->gate->open_server($id);
    await $server->set_scheduler(1) if $before->{event_scheduler};
    await $self->_publish($server->config);
    $memory->set(closed => undef);
    $self->_remember($row->%{qw(started_at binlog)}) if $row->{binlog};
    $self->enter('open');
    await $self->save;
    return "$id takes writes again";
}

# The settings to put in force, if any.
sub _attainable ($self, $row, $wanted) {
    return if !$wanted || !$wanted->{enabled};
    my $lacking = ackers_lacking($self->{snapshot}, $row, $wanted);
    return $wanted if !$lacking || !$self->memory->data->{owed} && !$self->record->{on_word};
    my $lowered = owe_semisync($self->cluster, $row->{id}, $wanted, $lacking);
    return $lowered->{enabled} || $self->record->{on_word} ? $lowered : undef;
}

sub _remember ($self, %facts) {
    my $before = $self->memory->server($self->record->{primary}) // return;
    return $self->memory->set_server($self->record->{primary}, { %$before, %facts });
}

sub undo ($self, $error) { return Future->done('failed') }

# It takes writes by now, so a route that fails is tried again by itself.
async sub _publish ($self, $config) {
    my $memory = $self->memory;
    my $from   = ($memory->data->{unpublished} // {})->{from} // $config->{id};
    $memory->set(unpublished => { from => $from });
    my $error = await failure_of(
        $self->gate->publish(Regent::Operation::Publish::change($self->cluster, $from, $config->{id})));
    return $error ? $self->note('clients may not find it: ' . error_text($error)) : $memory->set(unpublished => undef);
}

1;
