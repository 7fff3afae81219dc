package Regent::Server::Copying;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The statements that only a reseed needs.

use parent 'Regent::Server::Session';

async sub has_files_outside_datadir ($self) {
    my $places = await $self->rows(
        q{SHOW GLOBAL VARIABLES WHERE Variable_name IN ('innodb_data_home_dir', 'innodb_log_group_home_dir', 'innodb_undo_directory')}
    );
    return
        scalar grep { $_->{Value} !~ m{\A(?:\./?)?\z} && $_->{Value} =~ s{/+\z}{}r ne $self->{settings}{datadir} }
        @$places;
}

async sub has_clone_plugin ($self) {
    return scalar((await $self->rows(q{SHOW GLOBAL VARIABLES LIKE 'clone\_valid\_donor\_list'}))->@*);
}

# On a connection of its own, since it runs for as long as the copy takes.
async sub clone_from ($self, $donor) {
    await $self->change('SET GLOBAL clone_valid_donor_list = ?', "$donor->{ip}:$donor->{port}");
    await $self->change($self->dialect->unseal_sql);
    my $cloner = await $self->extra_connection('blocker');
    my $sql =
          'CLONE INSTANCE FROM ?@?:'
        . int($donor->{port})
        . ' IDENTIFIED BY ?'
        . ($donor->{ssl_ca} || $donor->{ssl} ? ' REQUIRE SSL' : '');
    return await $cloner->query($sql, $donor->{user}, $donor->{ip}, $donor->{password} // '');
}

sub abort_clone ($self) { return $self->release_write_lock }

async sub cloned_bytes ($self) {
    return (await $self->side_rows('SELECT SUM(data) AS bytes FROM performance_schema.clone_progress'))->[0]{bytes};
}

async sub cloned_position ($self) {
    my $status =
        (await $self->rows('SELECT binlog_file AS file, binlog_position AS pos FROM performance_schema.clone_status'))
        ->[0];
    return { file => $status->{file} =~ s{.*/}{}r, pos => 0 + $status->{pos} };
}

async sub has_been_cloned ($self) {
    return scalar((await $self->rows(q{SELECT 1 FROM performance_schema.clone_status WHERE state = 'Completed'}))->@*);
}

1;
