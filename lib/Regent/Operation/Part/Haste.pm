package Regent::Operation::Part::Haste;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;
use Regent::Util::Async 'background';

# Lets a winner with a large backlog apply faster: no syncing while it is still closed, and parallel workers that
# keep the commit order. The old values are journalled first. They are put back, and the logs flushed, before it opens.

use Regent::Util::Error 'fail';

use parent 'Regent::Operation::Part';

use constant { LARGE_BACKLOG => 500_000, MANY_TRANSACTIONS => 50, WORKERS => 4 };

async sub relax_durability ($self, $row) {
    return await $self->_change(
        $row->{id},
        sync_binlog                    => [$row->{sync_binlog},     0],
        innodb_flush_log_at_trx_commit => [$row->{flush_at_commit}, 2],

        # Handing each commit to MySQL's redo writer pays only with many more threads than an applier has.
        $row->{log_writer_threads} && $row->{workers} <= WORKERS ? (innodb_log_writer_threads => [1, 0]) : (),
    );
}

# Only while its applier is stopped. On MariaDB the workers are shared with any other channel.
async sub add_workers ($self, $row) {
    return if $row->{workers} || !$row->{keeps_commit_order} || $row->{other_channels}->@*;
    return await $self->_change($row->{id}, _workers($row) => [0, WORKERS]);
}

# It pays only on a slow disk, which the helper finds out for itself. Nothing depends on it.
sub read_ahead ($self, $row) {
    my ($id, $server) = ($row->{id}, $self->server($row->{id}));
    my @directories = ($server->config->{client_bindir}, "$row->{basedir}/bin");
    my %orders = (channel => $row->{channel}{name}, client => $server->client_options, directories => \@directories);
    return $self->{reading_ahead}{$id} //=
        background($self->cluster->node($id)->call(prefetch_start => %orders)->else_done);
}

# A server that cannot be reached stays in the record.
async sub put_back ($self, $id) {
    my ($record, $server) = ($self->record, $self->server($id));
    background($self->cluster->node($id)->call('prefetch_stop')->else_done) if delete $self->{reading_ahead}{$id};
    my $old = ($record->{hastened} // {})->{$id} // return;

    # MariaDB changes its workers only while replication is stopped.
    await $server->stop_replication($record->{channels}{$id}) if exists $old->{slave_parallel_threads};
    for my $name (sort keys %$old) { await $server->set_number($name => $old->{$name}) }
    await $server->flush_logs;
    delete $record->{hastened}{$id};
    return;
}

sub _workers ($row) { return $row->{flavor} eq 'mariadb' ? 'slave_parallel_threads' : 'slave_parallel_workers' }

async sub _change ($self, $id, %values) {
    my $operation = $self->operation;
    fail(cancelled => 'the operation is over') if $operation->record->{outcome};

    # A row that was read in haste does not show the usual values, so the first ones stand.
    my ($old, $usual) = map { $operation->record->{$_}{$id} //= {} } qw(hastened unhastened);
    $old->{$_} //= $usual->{$_} //= $values{$_}[0] for keys %values;
    await $operation->save;
    for my $name (sort keys %values) { await $operation->server($id)->set_number($name => $values{$name}[1]) }
    return;
}

1;
