package Regent::Node::LocalServer;

use v5.26;
use warnings;
use experimental 'signatures';

# The database server on this host, through its command-line client.

use File::Basename 'dirname';
use Regent::Node::Client;
use Regent::Node::Session;
use Regent::Node::System 'slurp';
use Regent::Position::File 'position';
use Regent::Util::Error 'fail';

use constant FLAGS => qw(user=s password=s password-file=s host=s port=i socket=s defaults-file=s client-bindir=s);

sub new ($class, %flags) {
    my %options = (%flags{qw(user password host port socket)}, include => $flags{'defaults-file'});
    fail(usage => "cannot read $options{include}: $!") if $options{include} && !-r $options{include};
    if (my $file = $flags{'password-file'}) {
        $options{password} = (slurp($file) // fail(usage => "cannot read $file: $!")) =~ s/[\r\n]+\z//r;
    }
    delete $options{host}      if $options{socket};
    $options{protocol} = 'TCP' if $options{port} && !$options{socket};
    return $class->for_client(\%options, $flags{'client-bindir'});
}

sub for_client ($class, $options, @directories) {
    return bless { options => $options, program => Regent::Node::Client::find_program(@directories) }, $class;
}

sub open_session ($self) { return Regent::Node::Session->new(@$self{qw(program options)}) }

# From now on, all statements go over one read-only session.
sub keep_session ($self) { return $self->{session} = $self->open_session }

sub rows ($self, $sql, $seconds = 30) {
    return (
          $self->{session}
        ? $self->{session}->rows($sql)
        : Regent::Node::Client->new(@$self{qw(program options)}, $sql)->rows($seconds)
    )->@*;
}

sub settings ($self) {
    return $self->{settings} //= ($self->rows(
              'SELECT VERSION() AS version, @@server_id AS server_id, @@datadir AS datadir,'
            . ' @@relay_log_basename AS relay_log, @@relay_log_purge AS purges, @@pid_file AS pid_file'
    ))[0];
}

sub is_mariadb ($self) { return $self->settings->{version} =~ /MariaDB/ }

# Each in the form that Regent::Node::Binlog::RelayFiles takes.
sub channels ($self) {
    my $settings = $self->settings;
    my $sql =
          $self->is_mariadb                          ? 'SHOW ALL SLAVES STATUS'
        : $settings->{version} =~ /\A(?:5\.|8\.0\.)/ ? 'SHOW SLAVE STATUS'
        :                                              'SHOW REPLICA STATUS';
    my $base = $settings->{relay_log} =~ m{\A/} ? dirname($settings->{relay_log}) : $settings->{datadir};
    return map {
        my $row    = $_;
        my %column = map { s/Source/Master/r => $row->{$_} } keys %$row;
        +{
            name      => $column{Connection_name} // $column{Channel_Name},
            directory => $base,
            source_id => $column{Master_Server_Id},
            applier   => position(@column{qw(Relay_Log_File Relay_Log_Pos)}),
            executed  => position(@column{qw(Relay_Master_Log_File Exec_Master_Log_Pos)}),
            received  => position(@column{qw(Master_Log_File Read_Master_Log_Pos)}),
        };
    } $self->rows($sql);
}

1;
