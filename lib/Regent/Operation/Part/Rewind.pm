package Regent::Operation::Part::Rewind;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Takes back the transactions that only a returned server has, for a rejoin.
#
# They are taken back in one transaction, which is logged. So at every moment the server's binlog tells the truth
# about its tables, and whoever finds a rewind cut short, with or without a journal, can invert the longer tail.
# Only then is the binlog reset. How far it has gone is in the cluster's memory, under `rewinds`.

use parent 'Regent::Operation::Part';

use List::Util 'first';
use Path::Tiny ();
use Regent::Decide::Containment 'has_gtids';
use Regent::Decide::Rewind qw(gtids_without is_taken_back_by progress_of_rewind table_key);
use Regent::Decide::Rewind qw(doubt_about_clients why_not_invert why_not_the_tail);
use Regent::Node::Binlog::Inverse 'inverse_of';
use Regent::Observe::Tail  qw(pacer parsed read_tail);
use Regent::Position::File qw(compare_positions position reaches);
use Regent::Util::Error    qw(error_kind error_text fail);

# `tail` and `tables` are known once the transactions have been fetched and examined.
use Class::Tiny qw(tail tables), { sql => sub ($self) { $self->returned->rewinding } };

sub returned ($self) { return $self->operation->returned }
sub row      ($self) { return $self->operation->row }
sub state    ($self) { return $self->cluster->memory->data->{rewinds}{ $self->record->{server} } }

sub transactions ($self) { return $self->tail->{transactions}->@* }

async sub store ($self, %changes) {
    $self->cluster->memory->mark(rewinds => $self->record->{server}, { ($self->state // {})->%*, %changes });
    await $self->cluster->memory->save;
    return await $self->operation->save;
}

# The step at which an earlier rewind of this server goes on, if one does.
async sub step_left ($self, $progress = {}) {
    my $state = $self->state // return;
    return if !$state->{position};
    my $server = $self->returned;
    my $sizes  = await $server->binlog_sizes;
    my $is_cut = ($sizes->{ $state->{position}{file} } // -1) < $state->{position}{pos};
    return if $is_cut && $state->{stage} ne 'resetting';
    my $since = $is_cut ? position($state->{position}{file} =~ s/\d+\z/000000/r, 4) : $state->{position};
    return scalar progress_of_rewind($state, { $self->row->%*, %$progress }, await $server->transactions_after($since));
}

# Copies them to the manager. Resolves to their number, and fails if they could not all be read.
async sub fetch ($self, $path, $judgement) {
    my ($row, $operation) = ($self->row, $self->operation);
    my $node = $self->cluster->node($row->{id});
    await $node->start;
    $self->{progress} = await $self->returned->progress;
    my $from    = $operation->end_of_reign // await $self->_first_extra($node, $judgement);
    my $extract = await $node->save_extract($path, $self->_binlog, from => $from, check => $operation->checker);
    fail(unreadable => $extract->{problem}) if $extract->{problem};
    fail(unreadable => 'the binlog on its host does not end where the server says; check ssh_host')
        if $extract->{last} && !reaches($self->{progress}{binlog}, $extract->{last})
        || !reaches($extract->{to}, $self->{progress}{binlog});
    $self->tail($extract->{transactions} ? undef : { transactions => [] });
    $self->{path} = $path;
    return $extract->{transactions};
}

async sub _first_extra ($self, $node, $judgement) {
    my $row = $self->row;
    fail(unreadable => 'without GTIDs, nothing shows where they begin') if !has_gtids($row);
    my $found = await $node->call(
        place_of => $self->_binlog,
        file     => $row->{binlog}{file},
        flavor   => $row->{flavor},
        gtids    => $judgement->{cluster_gtids},
        covers   => $judgement->{covers} || ''
    );
    return $found->{position};
}

# Changes nothing. Resolves to why they cannot be taken back, and the remedy if that is not a reseed.
async sub obstacle ($self, $judgement) {
    my $row = $self->row;
    return $judgement->{bar} if $judgement->{bar};
    my $tail = $self->tail // eval { await read_tail($self->{path}, $self->operation->checker) };
    die $@                if !$tail && error_kind($@) !~ /\A(?:unreadable|corrupt)\z/;
    return error_text($@) if !$tail;
    $self->tail($tail);
    my $why = why_not_the_tail($tail->{transactions}, $row, $judgement);
    return $why if $why;

    my $lacking = first { ($_->{needed_for} // '') eq 'a rewind' } (await $self->returned->missing_privileges)->@*;
    return "Regent's account lacks $lacking->{privilege} there",
        "Run there, with sql_log_bin=0: GRANT $lacking->{privilege} ON *.* TO $lacking->{account}"
        if $lacking;
    my $facts  = await $self->sql->rehearse($tail->{format});
    my %tables = map { table_key($_->{table}) => $_->{table} } map { $_->{changes}->@* } $self->transactions;
    $facts->{tables} = $self->tables({});
    for my $key (sort keys %tables) {
        $self->tables->{$key} = await $self->sql->describe($tables{$key});
    }
    return why_not_invert($tail->{transactions}, $row, $facts);
}

# Resolves to Regent::Decide::Rewind::doubt_about_clients.
async sub doubt ($self, $promotion, $mark) {
    my @transactions = $self->transactions;
    return $self->state->{doubt} && { text => $self->state->{doubt} } if $self->_was_judged(@transactions);
    my $file  = $transactions[-1]{start}{file};
    my $sizes = await $self->returned->binlog_sizes;
    return doubt_about_clients(
        \@transactions,
        promotion       => $promotion,
        first_contact   => $mark->{first_contact},
        stopped_cleanly => await($self->returned->is_closed_file($file, $sizes->{$file})),
        ping_interval   => $self->returned->config->{ping_interval}
    );
}

# A rewind that was cut short has judged these very transactions. Its own may have come after them.
sub _was_judged ($self, @transactions) {
    my $state = $self->state;
    return 0
        if !$state || $state->{stage} ne 'taking back' || compare_positions($state->{from}, $transactions[0]{start});
    return 1 if @transactions == $state->{count};
    return @transactions == $state->{count} + 1 && is_taken_back_by(reverse @transactions);
}

# $grounds are the gate's.
async sub take_back ($self, $judgement, $grounds) {
    my ($server, $row) = ($self->returned, $self->row);
    my @transactions = $self->transactions;
    $self->cluster->memory->mark(rewinds => $row->{id}, undef);
    await $self->store(
        stage     => 'taking back',
        operation => $self->record->{id},
        kept      => $self->{path},
        from      => $transactions[0]{start},
        count     => scalar @transactions,
        doubt     => $self->record->{rewound}{doubt},
        columns   => { map { $_ => _column_names($self->tables->{$_}) } keys $self->tables->%* },
    );
    await $server->stop_replication($row->{channel}) if $row->{channel};
    await $server->set_semisync({ enabled => 0 });

    # Without log_slave_updates, its GTIDs have gone on while its binlog has not.
    my $before = await $server->progress;
    await $self->_apply({ %$grounds, kept => $self->{path} });
    await $self->seal;
    await $server->flush_logs;

    my $after = await $server->progress;
    await $self->_check_logged;
    return await $self->store(
        stage        => 'taken back',
        position     => $after->{binlog},
        gtids_before => $after->{gtids},
        gtids        => has_gtids($row) ? gtids_without({ %$row, %$before }, $judgement) : '',
        last_seen    => { $row->%{qw(started_at sync_binlog flush_at_commit)}, binlog => $after->{binlog} },
    );
}

sub _column_names ($table) {
    return [map { $_->{name} } $table->{columns}->@*];
}

# A rival's rewind would have moved the binlog by now, or waits for the rows that this one has locked.
async sub _apply ($self, $grounds) {
    my ($server, $sql, $operation) = ($self->returned, $self->sql, $self->operation);
    my ($format, $pace) = ($self->tail->{format}, pacer($operation->checker));
    my @changes = reverse map { $_->{changes}->@* } $self->transactions;
    $self->{is_unsealed} = 1;
    await $sql->begin($format);
    for my $change (@changes) {
        my $events = inverse_of({ %$change, event => parsed($change) }, $format);
        await $operation->waiting_for('a change to ' . table_key($change->{table}), $sql->apply($events));
        await $pace->();
    }
    fail(unexpected_rows => 'something was written there meanwhile')
        if compare_positions((await $server->progress)->{binlog}, $self->{progress}{binlog});
    return await $self->gate->commit_rewind($server->id, $grounds);
}

# The server logs the rows that it really changed, and whatever anyone else has written.
async sub _check_logged ($self) {
    my $copy    = Path::Tiny->tempfile('regent-XXXXXX');
    my $extract = await $self->cluster->node($self->row->{id})
        ->save_extract("$copy", $self->_binlog, from => $self->{progress}{binlog});
    my $tail   = $extract->{transactions} && await read_tail("$copy", sub { });
    my @logged = $tail ? $tail->{transactions}->@* : { changes => [] };
    return if !$extract->{problem} && @logged == 1 && is_taken_back_by(@logged, $self->transactions);
    return fail(unexpected_rows => 'the server has logged other changes than were asked for');
}

# Ends the rewind's session, which rolls back what it has not committed, and stops privileged accounts again.
async sub seal ($self) {
    $self->sql->hang_up;
    return delete $self->{is_unsealed} && await $self->returned->forbid_writes(seal => $self->policy->{seals});
}

async sub reset_gtids ($self) {
    my ($server, $state) = ($self->returned, $self->state);
    fail(unexpected_rows => 'something was written there meanwhile')
        if !await $self->step_left(await $server->progress);
    await $self->store(stage => 'resetting', last_seen => { $state->{last_seen}->%*, $self->row->%{'started_at'} });
    await $self->gate->reset_gtids($server->id, $state->{gtids}, { written_off => 1 });
    my $after = await $server->progress;
    my $seen  = { $self->state->{last_seen}->%*, binlog => $after->{binlog} };
    return await $self->store(stage => 'reset', position => $after->{binlog}, last_seen => $seen);
}

sub _binlog ($self) { return (directories => [$self->row->{binlog_dir}], server_id => $self->row->{server_id}) }

1;
