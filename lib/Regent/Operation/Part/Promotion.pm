package Regent::Operation::Part::Promotion;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# What a failover and a switch share: giving the winner its ackers, opening it, and moving the other replicas.

use parent 'Regent::Operation';

use List::Util 'first';
use Regent::Decide::Topology qw(is_up known row_of source_of);
use Regent::Operation::Part::Follower 'follow';
use Regent::Operation::Part::Replica;
use Regent::Operation::Part::Rescue;
use Regent::Position 'gtids';
use Regent::Util::Async qw(background failure_of now poll settle_all within);
use Regent::Util::Error qw(error_kind error_text fail);

use constant ACKER_SECONDS => 5;

sub winner ($self) { return $self->server($self->record->{winner}) }

sub replica ($self, $id) {
    return $self->{replicas}{$id} //= Regent::Operation::Part::Replica->new(
        cluster => $self->cluster,
        id      => $id,
        saved   => $self->record->{channels}{$id}
    );
}

sub rescue ($self) {
    return $self->{rescue} //= Regent::Operation::Part::Rescue->new(cluster => $self->cluster, record => $self->record);
}

sub other_replicas ($self) {
    return grep { $_ ne $self->record->{winner} } $self->record->{replicas}->@*;
}

# Everything that undoing or finishing needs to know about how the servers were.
sub record_settings ($self, $snapshot, $primary) {
    my $record = $self->record;
    for my $row (grep { $_ != $primary } $snapshot->{servers}->@*) {
        my $channel = first { $_ && !$_->{on_feed} && $_->{source} eq $primary->{id} } $row->{channel},
            ($row->{remembered} // {})->{channel};
        $channel //= $self->_guess_channel($snapshot, $row) if source_of($row) eq $primary->{id};
        $record->{channels}{ $row->{id} }  = $channel // next;
        $record->{semisyncs}{ $row->{id} } = known($row)->{semisync};
    }
    my $seen = $self->kind eq 'switch' ? $primary : $primary->{remembered} // {};
    $record->{last_seen} =
        { $seen->%{qw(flavor server_id uuid binlog gtids sync_binlog flush_at_commit started_at events event_scheduler)}
        };
    $record->{had_channel} = $seen->{channel} ? 1 : 0;
    $record->{source_id}   = $seen->{server_id} // first { $_ } map { $_->{source_id} } values $record->{channels}->%*;
    $record->{semisyncs}{ $primary->{id} } = $seen->{semisync};
    $record->{wanted_semisync}             = $self->memory->data->{owed} // $seen->{semisync};
    $record->{boot_id}                     = ($self->memory->data->{processes}{ $primary->{id} } // {})->{boot_id};
    return;
}

# Another manager left this replica on its feed, and took the knowledge of its account with it.
sub _guess_channel ($self, $snapshot, $row) {
    my $model = first { $_ && !$_->{on_feed} } map { $_->{channel} } $snapshot->{servers}->@*;
    return { $row->{channel}->%*, $model ? $model->%{qw(host port user options by_gtid)} : () };
}

sub change ($self, %extra) {
    my $record = $self->record;
    return {
        kind         => $self->kind,
        from         => $self->server($record->{primary})->config,
        to           => $self->winner->config,
        number       => $record->{number},
        host_answers => $record->{host}{reachable},
        detach_old   => $record->{detach_old},
        %extra,
    };
}

# The position is fixed before the winner takes any write, so every replica attaches at the same place.
async sub record_position ($self) {
    my $record = $self->record;
    my $row    = await $self->winner->observe(quick => 1);
    @$record{qw(position gtids flavor winner_logs_updates)} = @$row{qw(binlog gtids flavor log_updates)};
    return;
}

sub wants_ackers ($self) {
    my $record = $self->record;
    return 0 if !($record->{wanted_semisync} // {})->{enabled} || $self->cluster->policy->{lenient};
    return 1 if $record->{semisyncs}{ $record->{winner} }{available};
    $self->note("$record->{winner} lacks the semi-sync source plugin, so it replicates asynchronously");
    return 0;
}

sub acker_ids ($self) {
    return
        grep { ($self->record->{semisyncs}{$_} // {})->{acknowledges} && !$self->record->{channels}{$_}{applier_error} }
        $self->other_replicas;
}

# With too few ackers the count is lowered, since a primary that can commit nothing is no primary.
async sub attach_ackers ($self, $seconds, @moves) {
    my ($record, $winner) = ($self->record, $self->winner);
    my $wanted  = $record->{wanted_semisync};
    my $clients = 0;
    my $settled = async sub {
        my $moved = grep { $_->is_done } @moves;
        return 1 if !$moved                  && !grep { !$_->is_ready } @moves;
        return 0 if $moved < $wanted->{acks} && grep  { !$_->is_ready } @moves;
        $clients = await $winner->semisync_clients;
        return $clients >= $wanted->{acks} || $clients >= $moved && !grep { !$_->is_ready } @moves;
    };
    await $self->bounded($seconds + 1, poll($seconds, $settled), $winner->id . ' did not answer');
    $clients = await $winner->semisync_clients if $clients < $wanted->{acks};
    return $clients                            if $clients >= $wanted->{acks};

    fail(timeout => "$clients of the $wanted->{acks} semi-sync ackers attached in time")
        if $self->kind eq 'switch' && $self->can_be_undone;
    $record->{owed} = $wanted;
    await $self->save;
    await $winner->set_semisync($clients ? { %$wanted, acks => $clients } : { enabled => 0 });
    $self->note(
        "$record->{winner} has $clients of the $wanted->{acks} semi-sync ackers that it should wait for, so it waits for $clients;"
            . ' a running monitor restores the setting when enough are attached');
    return $clients;
}

# Starts moving a replica, once.
sub move ($self, $id) {
    return $self->{moves}{$id} //= do {
        my $seconds  = $self->server($id)->config->{repoint_timeout};
        my $deadline = now + $seconds;
        my $check    = sub {
            fail(cancelled => 'the operation is being undone') if $self->{undoing};
            fail(deferred  => "it needs more than $seconds s to catch up; a running monitor attaches it later")
                if now > $deadline;
        };
        background(
            within($seconds + 5, $self->follow_winner($id, check => $check, patience => $seconds), 'it did not answer')
        );
    };
}

sub follow_winner ($self, $id, %limit) { return follow($self->replica($id), $self->rescue, %limit) }

# From here on the winner is the primary, whatever else happens.
sub adopt_winner ($self) {
    my ($record, $memory) = ($self->record, $self->memory);
    my %attached = map { $_ => 1 } $record->{winner}, ($record->{attached} // [])->@*;
    $memory->mark(behind => $_, $attached{$_} ? undef : { operation => $record->{id} })
        for keys $record->{channels}->%*, keys(($record->{absent} // {})->%*);
    $memory->mark(
        deposed => $record->{primary},
        $attached{ $record->{primary} }
        ? undef
        : {
            ($memory->data->{deposed}{ $record->{primary} } // {})->%*,
            operation => $record->{id},
            $record->%{qw(boot_id had_channel)}
        }
    );
    $memory->set(
        primary   => $record->{winner},
        inherited =>
            gtids($record, $record->{gtids}, $record->{flavor} eq 'mariadb' ? $memory->data->{inherited} : ())->text,
        owed         => $record->{owed},
        was_open     => 1,
        samples      => [],
        guard        => undef,
        arrangement  => undef,
        assured_from => undef
    );
    $memory->set(
        closed => $record->{opened} ? undef : { operation => $record->{id}, semisync => $record->{wanted_semisync} });

    # What was remembered of the winner as a replica must not pass for knowledge of it as a primary.
    my $remembered = $memory->server($record->{winner}) or return;
    my $semisync =
        $self->wants_ackers
        ? { $record->{wanted_semisync}->%*, $record->{owed} ? (active => 0) : () }
        : $remembered->{semisync};
    $memory->data->{servers}{ $record->{winner} } = {
        %$remembered,
        binlog  => $record->{position},
        gtids   => $record->{gtids},
        channel => $record->{old_channel} || $self->winner->config->{skip_reset_slave} ? $remembered->{channel} : undef,
        semisync => $semisync,
        $record->{last_seen}->%{qw(events event_scheduler)}
    };
    return;
}

async sub step_open ($self) {
    my ($record, $policy) = ($self->record, $self->cluster->policy);
    $self->adopt_winner;
    await $self->_publish             if $policy->{publish_first};
    await $self->winner->allow_writes if !$policy->{keep_read_only};
    $record->{opened} = 1;
    $record->{opened_after} //= $self->elapsed;
    $self->adopt_winner;
    await $self->_publish if !$policy->{publish_first};
    return "$record->{winner} takes writes";
}

async sub _publish ($self) {
    await $self->cluster->lock->confirm(1, $self->winner);
    my $error = await failure_of($self->cluster->routes->publish($self->change));
    die $error                       if $error && error_kind($error) eq 'lock';
    $self->record->{unpublished} = 1 if $error;
    $self->note('clients may not find the new primary: ' . error_text($error)) if $error;
    return;
}

async sub step_repoint ($self) {
    my $record = $self->record;
    my @ids    = $record->{skip_repoint} ? () : $self->other_replicas;
    await $self->save;
    my @errors = await settle_all(map { $self->move($_) } @ids);
    my %error  = map { $ids[$_] => $errors[$_] } 0 .. $#ids;

    my %attached = map { $_ => 1 } ($record->{attached} // [])->@*, grep { !$error{$_} } @ids;
    $record->{attached} = [grep { $attached{$_} } map { $_->id } $self->cluster->servers];
    for my $id (grep { $error{$_} } @ids) {
        my $text = $record->{left}{$id} = error_text($error{$id});
        $record->{channels}{$id}{delay} && error_kind($error{$id}) eq 'deferred'
            ? $self->log->info("$id: $text")
            : $self->note("$id is left behind: $text");
    }
    $self->note("$_ is left behind: $record->{absent}{$_}") for sort keys(($record->{absent} // {})->%*);
    $self->adopt_winner;
    return $record->{attached}->@*
        ? join(', ', $record->{attached}->@*) . " now follow $record->{winner}"
        : 'no replica was attached';
}

sub moves_events ($self) {
    my $seen = $self->record->{last_seen};
    return $seen->{event_scheduler} && ($seen->{events} // [])->@* && !$self->cluster->policy->{lenient};
}

# Replicas hold every event as disabled, whatever it was on the primary. Enabling one is logged, and that disables
# it on the old primary when it replicates.
async sub step_events ($self) {
    my ($record, $winner) = ($self->record, $self->winner);
    return if $self->cluster->policy->{lenient};
    my $events = $record->{last_seen}{events};
    my $move   = async sub {
        $self->note(
            "it is not known which scheduled events ran on $record->{primary}; enable them on $record->{winner} by hand"
        ) if !$events && await $winner->has_events;
        await $winner->enable_events(@$events) if $events && @$events;
        return $self->moves_events && await $winner->set_scheduler(1);
    };
    my $error = await failure_of($move->());
    $self->note("the scheduled events were not enabled on $record->{winner}: " . error_text($error)) if $error;
    return !$error && $events && @$events ? @$events . " scheduled events run on $record->{winner}" : undef;
}

# Servers that should have been moved but could not be reached.
sub record_absent ($self, $snapshot) {
    my $record  = $self->record;
    my %is_part = map { $_ => 1 } $record->{primary}, $record->{replicas}->@*;
    $record->{absent} = {
        map      { $_->{id} => 'it could not be reached: ' . ($_->{error} // 'its lock is held elsewhere') }
            grep { !$is_part{ $_->{id} } && !$_->{locked} && !$self->memory->data->{deposed}{ $_->{id} } }
            $snapshot->{servers}->@*
    };
    return;
}

# A journal is acted on only if no server has since been made a primary, or given another source, by someone else.
sub check_journal_against ($self, $snapshot, $may_be_open) {
    my $record     = $self->record;
    my %is_planned = map { $_ => 1 } grep { defined } @$record{qw(primary winner peer)};
    for my $id ($record->{replicas}->@*) {
        my $row = row_of($snapshot, $id) // fail(mismatch => "$id is in the journal, but no longer in the config");
        next if !is_up($row);
        my $is_winner = $id eq ($record->{winner} // '');
        next
            if $row->{channel}
            ? $is_planned{ source_of($row) } && !($is_winner && $may_be_open && $row->{channel}{receiver} ne 'stopped')
            : $is_winner && $may_be_open;
        fail(     mismatch => "the servers do not match the unfinished ${\ $self->kind} $record->{id}: $id "
                . ($row->{channel} ? 'replicates from ' . source_of($row) : 'is no longer a replica')
                . q{. Nothing was changed, and Regent is paused: look at 'regent status', then run 'regent resume'});
    }
    return;
}

# %undo: those of Regent::Operation::Part::Replica::put_back, and `after`, a Future to wait for first.
async sub put_replicas_back ($self, %undo) {
    $self->{undoing} = 1;
    my @ids = $self->record->{replicas}->@*;
    $self->replica($_)->abandoned(1) for @ids;
    my $put_back = async sub {
        my ($id) = @_;
        await failure_of($self->{moves}{$id}) if $self->{moves}{$id};
        await $undo{after}                    if $undo{after};
        return await $self->replica($id)->put_back(%undo);
    };
    my @errors = await settle_all(map { $put_back->($_) } @ids);
    $self->note("$ids[$_] could not be put back as it was: " . error_text($errors[$_]))
        for grep { $errors[$_] } 0 .. $#ids;
    return;
}

1;
