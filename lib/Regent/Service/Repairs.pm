package Regent::Service::Repairs;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# What a monitor does by itself beside a healthy primary: rejoins, owed settings, and the scheduled switch.

use List::Util 'any';
use Regent::Decide::Ackers 'ready_ackers';
use Regent::Decide::Relapse 'has_torn_relay_log';
use Regent::Decide::Return   qw(is_stopped_by_seal why_not_adopt);
use Regent::Decide::Topology qw(followers is_receiving is_up known row_of source_of);
use Regent::Observe::Account 'replication_password';
use Regent::Operation::Part::Owed 'restore_semisync';
use Regent::Position::File 'compare_positions';
use Regent::Util::Async qw(background failure_of now wall_time);
use Regent::Util::Error 'error_text';
use Regent::Util::Log;

use Class::Tiny qw(cluster manager sentinel);

use constant { RETRY_SECONDS => 5, NOTE_SECONDS => 10, OVERDUE_SECONDS => 600 };

async sub start_due ($self, $snapshot, $primary, $on_outcome) {
    return if $self->manager->operation;
    $self->_clear_marks($snapshot, $primary);
    $self->_note_needed($snapshot, $primary);
    $self->_learn_password($snapshot, $primary);
    await restore_semisync($self->cluster, $primary->{id}, ready_ackers($snapshot, $primary));
    await $self->_persist_read_only($snapshot);
    my $switch = await $self->_scheduled_switch($primary);
    return $switch ? $self->_start($switch, $on_outcome) : $self->start_rejoin($snapshot, $primary, $on_outcome);
}

sub start_rejoin ($self, $snapshot, $primary, $on_outcome) {
    return if $self->manager->operation;
    my $rejoin = $self->_next_rejoin($snapshot, $primary) // return;
    return $self->_start($rejoin, $on_outcome);
}

sub _start ($self, $operation, $on_outcome) {
    background($self->_perform($operation)->on_done($on_outcome)->else_done);
    return;
}

# Someone has attached the server by hand, unless it had a channel all along, as in a ring of two.
sub _clear_marks ($self, $snapshot, $primary) {
    my $memory = $self->cluster->memory;
    $memory->mark($_      => $primary->{id}, undef) for qw(deposed behind rewinds);
    $memory->mark(drained => $_, undef) for grep { !$memory->drain_of($_) } keys $memory->data->{drained}->%*;
    for my $row (grep { source_of($_) eq $primary->{id} && $_->{channel}{receiver} eq 'running' }
        $snapshot->{servers}->@*)
    {
        my $mark = $memory->data->{deposed}{ $row->{id} } // {};
        next if $mark->{reseeding} || _is_on_former_channel($row, $mark);
        $memory->mark($_ => $row->{id}, undef) for grep { $memory->data->{$_}{ $row->{id} } } qw(deposed behind);
        my $rewind = $memory->data->{rewinds}{ $row->{id} };
        $memory->mark(rewinds => $row->{id}, { %$rewind, stage => 'attached' }) if $rewind;
        $self->cluster->alert("rejoin $row->{id}" => undef)                     if !$rewind;
    }
    return;
}

# A mark that does not name the former channel's source is from an earlier release.
sub _is_on_former_channel ($row, $mark) {
    return $mark->{had_channel} && ($mark->{former_source} // source_of($row)) eq source_of($row);
}

# Tells each host from where on some replica may still need its relay logs. What a replica has only received is
# lost if it restarts, so what it has applied counts.
sub _note_needed ($self, $snapshot, $primary) {
    return if now < ($self->{noted_at} // -NOTE_SECONDS) + NOTE_SECONDS;
    my @channels = grep { $_ && $_->{source} eq $primary->{id} } map { known($_)->{channel} } $snapshot->{servers}->@*;
    my ($oldest) = sort { compare_positions($a, $b) } map { $_->{executed} } @channels;
    my @hosts    = grep { $_->{helper} && !$_->{relay_log_purge} } followers($snapshot, $primary->{id});
    return if !$oldest || !@hosts || $snapshot->{memory}{behind}->%*;
    $self->{noted_at} = now;
    background(
        $self->cluster->node($_->{id})->call(
            note_needed => server_id => $_->{server_id},
            source_id   => $primary->{server_id},
            position    => $oldest
        )->else_done
    ) for @hosts;
    return;
}

# After a failover, no replica may be left to tell it to the returning primary.
sub _learn_password ($self, $snapshot, $primary) {
    return if defined $self->cluster->learned_password || now < ($self->{asked_at} // -NOTE_SECONDS) + NOTE_SECONDS;
    $self->{asked_at} = now;
    return background(replication_password($self->cluster, $snapshot, $primary->{id})->else_done);
}

async sub _persist_read_only ($self, $snapshot) {
    my ($cluster, $wanted) = ($self->cluster, $snapshot->{settings}{boot_read_only});
    for my $row (grep { is_up($_) && $_->{locked} && !$_->{drained} } $snapshot->{servers}->@*) {
        my $server = $cluster->server($row->{id});
        my $done   = $cluster->memory->data->{persisted}{ $row->{id} };
        next if ($wanted ? ($done // 0) == $row->{started_at} : !$done) || !$server->dialect->can_persist;
        my $error = await failure_of($server->set_boot_read_only($wanted));
        $cluster->alert("boot_read_only $row->{id}" => $error
                && "boot_read_only failed on $row->{id}: " . error_text($error));
        $cluster->memory->mark(persisted => $row->{id}, $wanted && $row->{started_at}) if !$error;
    }
    return;
}

async sub _scheduled_switch ($self, $primary) {
    my $cluster  = $self->cluster;
    my $schedule = $cluster->memory->data->{schedule} // return;
    my $why =
          $schedule->{primary} ne $primary->{id}        ? "the primary is now $primary->{id}"
        : wall_time > $schedule->{at} + OVERDUE_SECONDS ? 'it is long overdue'
        :                                                 undef;
    return if !$why && wall_time < $schedule->{at};
    $cluster->memory->set(schedule => undef);
    await $cluster->memory->save;
    return $self->manager->create(switch => scheduled => 1, $schedule->%{qw(primary to kill_blockers wait)}) if !$why;
    $cluster->alert("schedule ${\ int $schedule->{at}}" => 'the switch scheduled for '
            . Regent::Util::Log::timestamp($schedule->{at})
            . " is dropped: $why");
    return;
}

# A refusal that more time cannot change holds until the server restarts or is rewound, or there is another primary.
sub _next_rejoin ($self, $snapshot, $primary) {
    my $memory = $snapshot->{memory};
    return if !$self->cluster->policy->{attaches_laggards} && !$snapshot->{settings}{auto_rejoin};

    delete $self->{tried} if ($self->{tried_under} // '') ne $primary->{id};
    $self->{tried_under} = $primary->{id};
    my %is_orphan = map { $_ => 1 } $self->_orphans($snapshot, $primary);
    my %is_broken = map { $_ => 1 } $self->_broken($snapshot, $primary);
    my $is_due    = sub ($id) {
               $is_orphan{$id}
            || $is_broken{$id}
            || $memory->{behind}{$id}
            || $memory->{deposed}{$id}
            || $memory->{rewinds}{$id};
    };
    delete $self->{tried}{$_} for grep { !$is_due->($_) } keys(($self->{tried} // {})->%*);
    for my $id (
        sort(keys %is_orphan),
        sort(keys %is_broken),
        keys $memory->{behind}->%*,
        $snapshot->{settings}{auto_rejoin} ? keys $memory->{deposed}->%* : (),
        _unchecked($snapshot, $primary)
        )
    {
        next if any { $_ } ($memory->{deposed}{$id} // $memory->{behind}{$id} // {})->@{qw(reseeding spared)};
        my $row   = row_of($snapshot, $id) // next;
        my $tried = $self->{tried}{$id}    // { at => -RETRY_SECONDS };
        next if $self->sentinel->is_watching($id) || $row->{obstacle} || $row->{drained};
        next if !$row->{locked} || !$is_broken{$id} && _is_halted($row, $memory->{behind}{$id});
        my $occasion = join ' ', $row->{started_at}, ($memory->{rewinds}{$id} // {})->{stage} // ();
        next
            if ($tried->{occasion} // '') eq $occasion
            && ($tried->{final} || now < $tried->{at} + RETRY_SECONDS);
        $self->{mended}{$id} = $row->{started_at} if $is_broken{$id};
        $self->{tried}{$id}  = { at => now, occasion => $occasion };
        return $self->manager->create(
            rejoin => server => $id,
            orphan => $is_orphan{$id},
            rewind => $snapshot->{settings}{auto_rewind}
        );
    }
    return;
}

# Replicas with a fault that a rejoin mends. Once for each start, since the damage may be in the primary's binlog.
sub _broken ($self, $snapshot, $primary) {
    my @broken = grep { has_torn_relay_log($_) || is_stopped_by_seal($_) } followers($snapshot, $primary->{id});
    return map { $_->{id} } grep { ($self->{mended}{ $_->{id} } // 0) != $_->{started_at} } @broken;
}

# Rewound servers whose rows have yet to be compared.
sub _unchecked ($snapshot, $primary) {
    my $rewinds = $snapshot->{memory}{rewinds};
    return grep { $rewinds->{$_} && !$rewinds->{$_}{flaw} }
        map { $_->{id} } grep { is_receiving($_) } followers($snapshot, $primary->{id});
}

sub _is_halted ($row, $mark) {
    my $channel = $row->{channel} // return 0;
    return $channel->{applier} eq 'stopped' && ($channel->{applier_error} || $mark && $mark->{halted});
}

# Replicas of a replica that neither they nor the manager have reached for failure_timeout.
sub _orphans ($self, $snapshot, $primary) {
    my (%since, @orphans);
    for my $row (grep { $_->{channel} && $_ != $primary && !$snapshot->{memory}{behind}{ $_->{id} } }
        $snapshot->{servers}->@*)
    {
        my $source = row_of($snapshot, source_of($row));
        next if $source == $primary || $source->{state} ne 'down' || $row->{channel}{receiver} ne 'connecting';
        next if $source->{drained} || $row->{drained};
        $since{ $row->{id} } = $self->{orphaned_since}{ $row->{id} } // now;
        next if now < $since{ $row->{id} } + $snapshot->{settings}{failure_timeout};
        my $why = why_not_adopt($row, $source, $primary);
        $self->cluster->alert("orphan $row->{id}" => $why
                && "$row->{id} has lost $source->{id}, and is not moved: $why");
        push @orphans, $row->{id} if !$why;
    }
    $self->{orphaned_since} = \%since;
    return @orphans;
}

async sub _perform ($self, $operation) {
    my $record = await $self->manager->perform($operation);
    if ($record->{scheduled}) {
        $self->cluster->alert(
            "schedule $record->{id}" => "the scheduled switch $record->{id} ended: "
                . ($record->{error} // $record->{outcome}),
            $record->{exit} ? 'warning' : 'info'
        );
        return $record;
    }
    $self->{tried}{ $record->{server} }{final} = $record->{final};
    delete $self->{tried}{ $record->{server} } if !$record->{error};
    $self->cluster->alert("rejoin $record->{server}" => $record->{error});
    return $record;
}

1;
