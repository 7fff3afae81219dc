package Regent::Node::Session;

use v5.26;
use warnings;
use experimental 'signatures';

# A command-line client that stays open, and can only read. An error in one statement does not end it.

use IO::Select;

use Regent::Node::Client;
use Regent::Util::Error 'fail';

use constant DONE => 'regent-done';

sub new ($class, $program, $options) {
    pipe my $statements, my $input or fail(refused => "pipe: $!");
    my $client =
        Regent::Node::Client->spawn($program, $options, $statements, qw(--unbuffered --binary-mode --skip-reconnect));
    my $self = bless { client => $client, input => $input, text => '' }, $class;
    $self->rows('SET SESSION TRANSACTION READ ONLY, ISOLATION LEVEL READ COMMITTED; SET SESSION lock_wait_timeout = 1');
    return $self;
}

sub handle ($self) { return $self->{client}{output} }

sub submit ($self, $statements) {
    @$self{qw(text is_busy)} = ('', 1);
    return syswrite $self->{input}, $statements . "SELECT 1 AS `${\ DONE}`;\n";
}

sub is_free ($self, $seconds = 0) {
    while ($self->{is_busy} && IO::Select->new($self->handle)->can_read($seconds)) {
        sysread $self->handle, $self->{text}, 65_536, length $self->{text}
            or fail(sql => "the client ended: $self->{text}");
        $self->{is_busy} = $self->{text} !~ s/${\ DONE}\n1\n\z//;
        fail(unreachable => 'the server has gone away') if $self->{text} =~ /^ERROR 20(?:06|13)/m;
    }
    return !$self->{is_busy};
}

sub rows ($self, $sql) {
    $self->submit("$sql;\n");
    for (1 .. 30) { last if $self->is_free(1) }
    fail(sql => $self->{text} || 'the server does not answer') if $self->{is_busy} || $self->{text} =~ /^ERROR \d+/m;
    return Regent::Node::Client::parse_rows($self->{text});
}

1;
