package Regent::Operation::Reseed;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Rebuilds a server from a healthy replica, and attaches it. Only ever run by hand; the record starts with `server`.
# From the first destructive step until the end, the server is marked, so that it is neither promoted nor attached.

use parent 'Regent::Operation';

use List::Util 'first';
use Regent::Decide::Topology qw(errant_transactions find_primary followers is_up row_of);
use Regent::Observe::Account 'replication_password';
use Regent::Operation::Part::Copy::Backup;
use Regent::Operation::Part::Copy::Clone;
use Regent::Operation::Part::Replica;
use Regent::Position::File qw(file_number position);
use Regent::Util::Async    qw(failure_of poll settle_all);
use Regent::Util::Error 'fail';

sub kind          ($self) { return 'reseed' }
sub steps         ($self) { return qw(lock keep copy attach) }
sub moves_primary ($self) { return 0 }
sub target        ($self) { return $self->server($self->record->{server}) }

async sub plan ($self) {
    my ($id, $cluster) = ($self->record->{server}, $self->cluster);
    await $cluster->start_nodes;
    my $snapshot = $self->{snapshot} = await $cluster->snapshot(patience => 3);
    my ($primary, $why) = find_primary($snapshot);
    my $row = $self->{row} = row_of($snapshot, $id);
    fail(refused => 'there is no writable primary' . ($why ? ": $why" : ''))
        if !$primary || !is_up($primary) || $primary->{read_only};
    fail(refused => "$id is the primary") if $primary == $row;
    fail(refused => "$id has replicas of its own; move them first")
        if grep { $_ != $primary } followers($snapshot, $id);

    my $mark = $snapshot->{memory}{deposed}{$id} // {};
    $self->{facts} = $mark->{reseeding} // (
        is_up($row)
        ? { $row->%{qw(id datadir pid_file flavor release)} }
        : fail(refused => "$id cannot be reached: $row->{error}. Start it")
    );
    my $donor = $self->{donor} =
        (first { $_ != $row && _can_donate($snapshot, $_, $primary, $self->{facts}) }
            followers($snapshot, $primary->{id}))
        // fail(refused =>
            'no replica can be copied: it must run the same version, and replicate with no delay, filter, error or errant transaction'
        );

    my $class =
        $donor->{flavor} eq 'mariadb'
        ? 'Regent::Operation::Part::Copy::Backup'
        : 'Regent::Operation::Part::Copy::Clone';
    $self->{copy} =
        $class->new(cluster => $cluster, donor => $donor->{id}, target => $id, check => sub { $self->check_cancelled });
    my @obstacles = await $self->{copy}->obstacles($donor, $self->{facts});
    push @obstacles, await $self->_doubts_about_host($mark)         if !@obstacles;
    push @obstacles, "$id is writable. Set read_only=1 there first" if !$mark->{reseeding} && !$row->{read_only};
    return {
        server   => $id,
        primary  => $primary->{id},
        donor    => $donor->{id},
        refusals => [map { { code => 'cannot_copy', text => $_ } } @obstacles],
        actions  => [
            $mark->{reseeding}
            ? ()
            : "save the transactions that $id wrote itself in " . $cluster->config->state_directory,
            "DESTROY all data in $self->{facts}{datadir} on $id",
            "copy $donor->{id} with " . $self->{copy}->method,
            "attach it to $primary->{id}",
        ],
    };
}

# A wrong ssh_host would have another server stopped and emptied. The host must have this server's own binlog.
async sub _doubts_about_host ($self, $mark) {
    my ($row, $node) = ($self->{row}, $self->cluster->node($self->{row}{id}));
    my $host = join ':', map { $_ // '' } $node->config->@{qw(hostname ssh_host ssh_port)};
    return "$row->{id} cannot be reached over SSH" if !$node->is_ready;
    return $mark->{reseeding}{host} eq $host
        ? ()
        : "the SSH settings of $row->{id} have changed since the reseed began"
        if $mark->{reseeding};

    $self->{facts}{host} = $host;
    my $is_there = $row->{binlog} && !await failure_of($node->call(
        try_binlog => directories => [$row->{binlog_dir}],
        from       => $row->{binlog},
        server_id  => $row->{server_id}
    ));
    return $is_there
        ? ()
        : "the host that SSH reaches does not show the binlog of $row->{id}, so it may be another's. Check ssh_host and log_bin";
}

sub _can_donate ($snapshot, $row, $primary, $target) {
    my $channel = $row->{channel};
    return
           "@$channel{qw(receiver applier)}" eq 'running running'
        && !$channel->{delay}
        && !$channel->{filters}
        && !$row->{other_channels}->@*
        && $row->{flavor} eq $target->{flavor}
        && int($row->{release} / 100) == int($target->{release} / 100)
        && errant_transactions($snapshot, $row, $primary)->is_empty;
}

async sub step_lock ($self) {
    my ($record, $plan) = ($self->record, await $self->plan);
    $self->refuse_if($plan->{refusals});
    @$record{qw(primary donor channel)} = (@$plan{qw(primary donor)}, $self->{donor}{channel});
    $self->{password} = await replication_password($self->cluster, $self->{snapshot}, $record->{primary});
    await $self->take_locks($self->{snapshot}, $record->{donor}, is_up($self->{row}) ? $record->{server} : ());
    return;
}

# Nothing is destroyed unless this has worked.
async sub step_keep ($self) {
    my ($record, $row, $cluster) = ($self->record, $self->{row}, $self->cluster);
    my $mark = $self->memory->data->{deposed}{ $row->{id} } // {};
    return if $mark->{reseeding};

    my $promotion = $mark->{operation} && await $cluster->past_operation($mark->{operation});
    my $sizes     = await $self->target->binlog_sizes;
    my ($oldest)  = sort { file_number($a) <=> file_number($b) } keys %$sizes;
    my $end       = $promotion && $promotion->{primary} eq $row->{id} && $promotion->{end};
    my $from      = $end && ($sizes->{ $end->{file} } // 0) >= $end->{pos} ? $end : position($oldest, 4);
    my $path      = $cluster->config->state_directory . "/$record->{id}-own.binlog";
    my $extract   = await $cluster->node($row->{id})->save_extract(
        $path,
        directories => [$row->{binlog_dir}],
        from        => $from,
        only_from   => $row->{server_id},
        check       => sub { $self->check_cancelled }
    );
    fail(refused => "its transactions could not be saved, so nothing was destroyed: $extract->{problem}")
        if $extract->{problem};
    $record->{kept} = $extract->{transactions} ? $path : undef;
    return $extract->{transactions}
        ? "$extract->{transactions} transactions of its own are saved in $path"
        : 'it has no transactions of its own';
}

# Without GTIDs, the donor's applier stands still during the copy, so that the copy has a known position.
async sub step_copy ($self) {
    my ($record, $memory, $donor) = ($self->record, $self->memory, $self->server($self->record->{donor}));
    $memory->mark(deposed => $record->{server}, { operation => $record->{id}, reseeding => $self->{facts} });
    await $memory->save;
    await $self->save;
    await $self->target->stop_replication($self->{row}{channel}) if $self->{row}{channel};
    if (!$record->{channel}{by_gtid}) {
        await $donor->stop_applier($record->{channel});
        $record->{position} = (await $donor->channel($record->{channel}{name}))->{executed};
    }
    await $self->{copy}->copy($self->{donor}, $self->{facts});
    await $self->_release_donor;
    return "$record->{donor} is copied";
}

async sub step_attach ($self) {
    my ($record, $target, $cluster) = ($self->record, $self->target, $self->cluster);
    $target->disconnect;
    my $is_back = async
        sub { $self->check_cancelled; !(await failure_of($cluster->lock->log_in($target))) && $target->is_locked };
    await poll($self->{copy}->SERVICE_SECONDS, $is_back) or fail(timeout => "$record->{server} did not start");
    my $row = await $target->observe;
    fail(failed => "the copy into $record->{server} did not complete")
        if $row->{flavor} eq 'mysql' && !await $target->has_been_cloned;
    await $target->set_number(read_only => 1);

    # It has inherited the donor's channel, without the relay logs.
    for my $channel ($row->{channels}->@*) {
        await $self->gate->forget_source($target->id, $channel, { written_off => 1 });
    }
    await $self->gate->reset_binlog($target->id, { written_off => 1 })
        if $row->{flavor} eq 'mariadb' && $row->{log_bin};
    await $target->set_semisync({ enabled => 0 });
    my $replica = Regent::Operation::Part::Replica->new(
        gate  => $self->gate,
        id    => $record->{server},
        saved => Regent::Operation::Part::Replica::modelled_on($record->{channel})
    );
    await $replica->attach(
        $record->{primary}, { written_off => 1 },
        password => $self->{password},
        by_gtid  => $record->{channel}{by_gtid},
        position => $record->{position}
    );
    $self->memory->mark($_ => $record->{server}, undef) for qw(deposed behind doubted stranded rewinds);
    return "$record->{server} follows $record->{primary}";
}

async sub undo ($self, $error) {
    my ($record, $cluster) = ($self->record, $self->cluster);
    await settle_all($self->target->abort_clone,
        map { $cluster->node($_)->call('programs_end') } @$record{qw(server donor)});
    await $self->_release_donor;
    $self->note("$record->{server} may hold no usable data. Run 'regent rejoin $record->{server} --reseed' again");
    return 'undone';
}

async sub _release_donor ($self) {
    my ($record, $donor) = ($self->record, $self->server($self->record->{donor}));
    await $self->cluster->lock->log_in($donor);
    my $channel = await $donor->channel($record->{channel}{name});
    return $channel->{applier} eq 'stopped' && await $donor->start_applier($channel);
}

1;
